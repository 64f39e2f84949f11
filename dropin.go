package fusegraph

import (
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/machine"
)

// NewTapeMachine is [NewMachine] with the signature and the options of gorgonia.NewTapeMachine.
// Without [VMOptions], a graph with too little work for a GPU runs on the CPU.
// If the graph or an option is refused, RunAll and the other methods return the error.
func NewTapeMachine(g *G.ExprGraph, opts ...G.VMOpt) *Machine { return dropIn(frontend.Tape, g, opts) }

// NewLispMachine is [NewTapeMachine] for gorgonia.NewLispMachine. Its graph needs no call of gorgonia.Grad:
// each run adds the gradient of the graph's roots to that of every input, unless it has gorgonia.ExecuteFwdOnly.
func NewLispMachine(g *G.ExprGraph, opts ...G.VMOpt) *Machine { return dropIn(frontend.Lisp, g, opts) }

// VMOptions passes this package's options, such as [WithResident], to [NewTapeMachine] or [NewLispMachine].
// It means nothing to Gorgonia's own machines.
func VMOptions(opts ...Option) G.VMOpt { return G.WithEngine(optionCarrier{opts: opts}) }

// optionCarrier travels as an engine, which is the only value of a caller's that a VMOpt can hand to a machine.
type optionCarrier struct {
	G.StandardEngine
	opts []Option
}

func dropIn(kind frontend.VM, g *G.ExprGraph, opts []G.VMOpt) *Machine {
	s, err := frontend.ReadVMOpts(kind, g, opts)
	if err != nil {
		return &Machine{machine.Failed(fmt.Errorf("fusegraph: %w", err))}
	}
	own := []Option{setting("New"+string(kind), machineCalls, func(c *config) {
		c.Source, c.WatchNaN, c.WatchInf, c.KeepsRuns = s.Source, s.WatchNaN, s.WatchInf, true
		c.Log = machine.Log{Logger: s.Logger, Format: s.ValueFormat, Watched: s.Logged}
	})}
	for _, engine := range s.Engines {
		switch engine := engine.(type) {
		case optionCarrier:
			own = append(own, engine.opts...)
		case G.StandardEngine, *G.StandardEngine, tensor.StdEng, *tensor.StdEng, tensor.Float32Engine, tensor.Float64Engine:
		default:
			return &Machine{machine.Failed(fmt.Errorf("fusegraph: WithEngine: fused kernels cannot compute through a %T: leave the option out", engine))}
		}
	}
	if len(own) == 1 {
		own = append(own, setting("", machineCalls, func(c *config) { c.DeviceName, c.BySize = "cpu", true }))
	}
	m, err := NewMachine(s.Graph, own...)
	if err != nil {
		return &Machine{machine.Failed(err)}
	}
	return m
}
