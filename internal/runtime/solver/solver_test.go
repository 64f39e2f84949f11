package solver

import (
	"errors"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

var errFull = errors.New("out of memory")

// scarce is a device that grants a number of allocations.
type scarce struct {
	target.Device
	left int
}

func (d *scarce) Alloc(bytes int) (target.Memory, error) {
	if d.left == 0 {
		return nil, errFull
	}
	d.left--
	return d.Device.Alloc(bytes)
}

// One weight is on the host and one on a device, which fails each allocation once.
func TestAStepThatRunsOutOfMemoryChangesNothing(t *testing.T) {
	k := optest.NewKit(G.Float64)
	onHost, onDevice := k.Given([]float64{1, 2}, 2), k.Given([]float64{3, 4}, 2)
	_, err := G.Grad(G.Must(G.Sum(G.Must(G.HadamardProd(onHost, onDevice)))), onHost, onDevice)
	optest.Must(t, err)
	m, err := optest.Interpret(k.Graph, frontend.Options{})
	optest.Must(t, err)
	optest.Run(t, m)

	device, typ := &scarce{cpu.Open(), 1}, graph.Type{DType: graph.F64, Shape: graph.Shape{2}}
	client, gradient := resident.NewClient(k.Graph), resident.HoldGradient(onDevice, typ)
	input := &client.Inputs[slices.IndexFunc(client.Inputs, func(in resident.Input) bool { return in.Node == onDevice })]
	input.Resident = true
	optest.Must(t, input.Follow(&frontend.Input{Node: onDevice, Type: typ}))
	memory, err := gradient.On(device, graph.F64)
	optest.Must(t, err)
	optest.Must(t, memory.Upload(graph.NewTensor(typ, []float64{1, 2}).Bytes))
	gradient.Commit(false)
	optest.Must(t, m.Program.Outputs[1].Withhold(gradient.Handle))

	adam := New(method.Adam, []G.SolverOpt{G.WithLearnRate(0.5)})
	failures := 0
	for ; errors.Is(adam.Step([]G.ValueGrad{onHost, onDevice}), errFull); device.left++ {
		failures++
	}
	optest.Must(t, errors.Join(adam.Close(), gradient.Release(), client.Close()))
	if failures != 3 {
		t.Errorf("%d steps failed, want one for the weight and one for each moment", failures)
	}
	optest.Same(t, "the weights", slices.Concat(optest.Floats(t, onHost.Value()), optest.Floats(t, onDevice.Value())), []float64{0.5, 1.5, 2.5, 3.5}, 1e-7)
}

func TestANewRateCompilesNothing(t *testing.T) {
	k := optest.NewKit(G.Float64)
	w := k.Given([]float64{1, 2}, 2)
	_, err := G.Grad(G.Must(G.Sum(G.Must(G.Square(w)))), w)
	optest.Must(t, err)
	m, err := optest.Interpret(k.Graph, frontend.Options{})
	optest.Must(t, err)
	sgd, plans := New(method.Vanilla, nil), map[*engine.Compiled]bool{}
	for _, rate := range []float64{0.25, 0.125} {
		optest.Run(t, m)
		sgd.Set([]G.SolverOpt{G.WithLearnRate(rate)})
		optest.Must(t, sgd.Step([]G.ValueGrad{w}))
		plans[sgd.state.batches[0].compiled] = true
	}
	if len(plans) != 1 {
		t.Errorf("two rates took %d plans", len(plans))
	}
	optest.Same(t, "the weights", optest.Floats(t, w.Value()), []float64{0.375, 0.75}, 1e-12)
	optest.Must(t, sgd.Close())
}
