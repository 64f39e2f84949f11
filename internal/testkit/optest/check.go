package optest

import (
	"fmt"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// Fault says what the TapeMachine makes of a case.
type Fault uint8

const (
	None          Fault = iota
	WrongGradient       // its value is right
	WrongValue          // the case needs a Reference
	Crashes             // it fails or panics; the case needs a Reference
)

// Case is one use of an op.
type Case struct {
	// Name starts with the function under test, which ends at the first space.
	Name  string
	Build func(k *Kit) (*G.Node, error)
	// Reference computes the same values in a way that the TapeMachine gets
	// right. It must draw the same inputs.
	Reference func(k *Kit) (*G.Node, error)
	Stock     Fault
	// Flat is set if the variables only scale the op's result, and no gradient passes through it.
	Flat bool
	Host bool // the op runs through its own Do
	// Float32Only is for an op whose reference exists in float32 alone.
	Float32Only bool
}

// Opener makes the machine under test. The machine must draw the same random
// numbers, if any, on every run.
type Opener func(t *testing.T, g *G.ExprGraph) G.VM

// Stock opens a TapeMachine.
func Stock(_ *testing.T, g *G.ExprGraph) G.VM { return G.NewTapeMachine(g) }

// Trial is a case built in one precision, on one machine that has run once.
type Trial struct {
	*Kit
	Machine G.VM
	cost    *G.Node
	value   G.Value
}

// Start builds a graph, with gradients if asked and if it has variables, and runs it.
func Start(t *testing.T, build func(*Kit) (*G.Node, error), dt tensor.Dtype, gradients bool, open Opener) *Trial {
	t.Helper()
	trial := &Trial{Kit: NewKit(dt)}
	trial.start(t, open, func() {
		y, err := build(trial.Kit)
		Must(t, err)
		G.Read(y, &trial.value)
		if gradients && len(trial.Variables) > 0 {
			trial.cost = trial.Cost(y)
			grad(t, trial.cost, trial.Variables...)
		}
	})
	return trial
}

// Mapper is a machine that runs a copy of the graph.
type Mapper interface{ Node(old *G.Node) *G.Node }

// building lets tests run in parallel: Gorgonia writes to its shared constants as it builds a graph.
var building sync.Mutex

func (tr *Trial) start(t *testing.T, open Opener, build func()) {
	t.Helper()
	func() {
		building.Lock()
		defer building.Unlock()
		build()
	}()
	tr.Machine = open(t, tr.Graph)
	t.Cleanup(func() { Must(t, tr.Machine.Close()) })
	if m, ok := tr.Machine.(Mapper); ok {
		tr.cost = m.Node(tr.cost)
		for i, x := range tr.Variables {
			tr.Variables[i] = m.Node(x)
		}
	}
	Run(t, tr.Machine)
}

// Value returns the elements of the op's result.
func (tr *Trial) Value(t *testing.T) []float64 { return Floats(t, tr.value) }

// Gradients returns those of all variables, end to end.
func (tr *Trial) Gradients(t *testing.T) (all []float64) {
	for _, x := range tr.Variables {
		all = append(all, Grad(t, x)...)
	}
	return all
}

// Check tests a machine on a case. In float64, values must match the TapeMachine's,
// and gradients must match finite differences. Float32 must match float64.
func (c Case) Check(t *testing.T, open Opener) {
	reference, precision, tolerance := c.Reference, G.Float64, 1e-11
	if reference == nil {
		reference = c.Build
	}
	if c.Float32Only {
		precision, tolerance = G.Float32, 1e-5
	}
	want := Start(t, reference, precision, false, Stock).Value(t)
	if !c.Float32Only || !c.Host {
		wide := Start(t, c.Build, G.Float64, true, open)
		Same(t, "float64 value", wide.Value(t), want, tolerance)
		gradients := wide.Gradients(t)
		Differences(t, wide.Machine, wide.cost, wide.Variables...)
		defer func() {
			Same(t, "float32 gradients", Start(t, c.Build, G.Float32, true, open).Gradients(t), gradients, 1e-4)
		}()
	}
	Same(t, "float32 value", Start(t, c.Build, G.Float32, false, open).Value(t), want, 2e-5)
}

// Differences checks the gradients that m has just computed against central
// differences of the cost, at a spread of elements of each float64 variable.
func Differences(t *testing.T, m G.VM, cost *G.Node, variables ...*G.Node) {
	t.Helper()
	const step, probes = 1e-6, 12
	gradients := make([][]float64, len(variables))
	for i, x := range variables {
		gradients[i] = Grad(t, x)
	}
	for v, x := range variables {
		data, err := gvalue.Tensor(x.Value())
		Must(t, err)
		costAt := func(i int, value float64) float64 {
			defer data.Set(i, data.At(i))
			data.Set(i, value)
			Run(t, m)
			return Floats(t, cost.Value())[0]
		}
		var got, want []float64
		for p := range min(probes, data.Len()) {
			i := p * 7919 % data.Len() // a prime, so that the probes fall on all axes
			got = append(got, gradients[v][i])
			want = append(want, (costAt(i, data.At(i)+step)-costAt(i, data.At(i)-step))/(2*step))
		}
		Same(t, fmt.Sprintf("gradient of %s against finite differences", x.Name()), got, want, 1e-7)
	}
}
