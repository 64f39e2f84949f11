// Package engine takes a graph through the passes and lowering to a device,
// and keeps the results for reuse.
package engine

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"runtime/debug"
	"slices"
	"time"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gpu"
	"github.com/fusegraph/fusegraph/internal/mem"
	"github.com/fusegraph/fusegraph/internal/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/lower"
	"github.com/fusegraph/fusegraph/passes"
)

// Settings are the choices that hold for every graph of one machine.
type Settings struct {
	Device             backend.Device // nil if nothing is to run
	Target             plan.Target
	Storage            graph.DType
	TF32               bool
	Deterministic      bool
	Without            []string
	WatchNaN, WatchInf bool
	Tuning             io.Writer // takes the tuner's progress; nil for no tuning
}

// Signature says how a graph's inputs and outputs are passed. A nil slice leaves all of them in host memory.
type Signature struct {
	Inputs, Outputs []plan.Param
	// Add lists the resident outputs that are added to what their memory holds.
	Add []int
	// Update maps a resident output to the resident input whose memory it replaces.
	Update map[int]int
}

// Compiled is a graph's plan, for the input values that its guards accept.
type Compiled struct {
	*passes.Result
	Source *graph.Graph // before the passes
	Plan   *plan.Plan

	settings        *Settings
	inputs, outputs int
	add             []int
	watched         []*graph.Node
	flags           []byte
	executable      backend.Executable
	args            []backend.Arg
}

// Compile plans g. value gives an input's current value, if it has one.
func Compile(g *graph.Graph, s *Settings, sig Signature, value func(input int) (graph.Tensor, bool)) (_ *Compiled, err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("a fault in the compiler, which WithoutRule may avoid: %v\n%s", r, debug.Stack())
		}
	}()
	result, err := passes.Run(g, passes.Options{Without: s.Without, Value: value})
	if err != nil {
		return nil, err
	}
	c := &Compiled{Result: result, Source: g, settings: s, inputs: len(g.Inputs), outputs: len(g.Outputs), add: sig.Add}
	opts := plan.Options{Target: s.Target, Storage: s.Storage, TF32: s.TF32, Deterministic: s.Deterministic, InPlace: map[int]int{}}
	if g, err = c.extend(result.Graph); err != nil {
		return nil, err
	}
	opts.Inputs, opts.Outputs = make([]plan.Param, len(g.Inputs)), make([]plan.Param, len(g.Outputs))
	copy(opts.Inputs, sig.Inputs)
	copy(opts.Outputs, sig.Outputs)
	maps.Copy(opts.InPlace, sig.Update)
	for i, output := range sig.Add {
		opts.Inputs[c.inputs+i], opts.InPlace[output] = sig.Outputs[output], c.inputs+i
	}
	start := time.Now()
	if c.Plan, err = lower.Lower(g, opts); err != nil {
		return nil, err
	}
	slog.Debug("fusegraph: planned", "steps", len(c.Plan.Steps), "arena_bytes", c.Plan.ArenaBytes, "guards", len(c.Guards), "took", time.Since(start))
	return c, nil
}

// extend adds an input for each output that accumulates, and an output for the watches.
func (c *Compiled) extend(g *graph.Graph) (*graph.Graph, error) {
	watching := c.settings.WatchNaN || c.settings.WatchInf
	if len(c.add) == 0 && !watching {
		return g, nil
	}
	wider := *g
	if watching {
		c.watched = watchable(g)
		wider.Outputs = slices.Clone(g.Outputs)
		for _, n := range c.watched {
			wider.Outputs = append(wider.Outputs, n.Out[0])
		}
	}
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		results := b.Inline(&wider, b.InputsLike(g), nil)
		outputs, watched := results[:c.outputs:c.outputs], results[c.outputs:]
		for _, i := range c.add {
			outputs[i] = b.Op(graph.Add, b.Input(outputs[i].Type), outputs[i])
		}
		if len(watched) > 0 {
			c.flags = mem.Alloc(len(watched) * graph.F32.Size())
			outputs = append(outputs, c.settings.flags(b, watched))
		}
		return outputs
	})
}

// Role says which input or output a parameter of the plan stands for.
type Role struct {
	Output bool
	Index  int
}

// Load readies the plan on the device, once.
func (c *Compiled) Load() (err error) {
	if c.executable == nil {
		if card, ok := c.settings.Device.(gpu.Device); ok && c.settings.Tuning != nil {
			if err := card.Tune(c.Plan, c.settings.Tuning); err != nil {
				return err
			}
		}
		start := time.Now()
		if c.executable, err = c.settings.Device.Compile(c.Plan); err != nil {
			return err
		}
		slog.Debug("fusegraph: loaded a plan", "device", c.settings.Device.Name(), "took", time.Since(start))
		c.args = make([]backend.Arg, len(c.Plan.Params))
	}
	return nil
}

// Binder supplies each parameter that a plan uses.
type Binder func(Role, *plan.Buffer) (backend.Arg, error)

// Run executes the plan.
func (c *Compiled) Run(bind Binder, random philox.State) error {
	return c.call(bind, func() error { return c.executable.Run(c.args, random) })
}

// Profile is Run, and times each step.
func (c *Compiled) Profile(bind Binder, random philox.State) (laps []backend.Lap, err error) {
	err = c.call(bind, func() (err error) {
		laps, err = c.executable.Profile(c.args, random)
		return err
	})
	return laps, err
}

func (c *Compiled) call(bind Binder, execute func() error) error {
	if err := c.Load(); err != nil {
		return err
	}
	defer clear(c.args) // hold on to nothing of the caller's
	for i, b := range c.Plan.Params {
		role := Role{b.Home == plan.Output, b.Index}
		if b.Home == plan.InOut && b.Index >= c.inputs {
			role = Role{true, c.add[b.Index-c.inputs]}
		}
		var err error
		if role == (Role{true, c.outputs}) {
			c.args[i].Host = c.flags
		} else if c.args[i], err = bind(role, b); err != nil {
			return err
		}
	}
	if err := execute(); err != nil {
		return err
	}
	return c.checkFlags()
}

// Close frees what Load made.
func (c *Compiled) Close() error {
	if c.executable == nil {
		return nil
	}
	defer func() { c.executable = nil }()
	return c.executable.Close()
}
