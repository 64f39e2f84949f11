package tests

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// eachTrained calls f once a resident weight has come to -3.
func eachTrained(t *testing.T, f func(t *testing.T, d descent, m *fusegraph.Machine), opts ...fusegraph.Option) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		d := newDescent(t, nil)
		m := machine(t, d.ExprGraph, append(opts, device, fusegraph.WithResident(d.w))...)
		d.train(t, m, 3)
		f(t, d, m)
	})
}

func (d descent) step(t *testing.T) {
	t.Helper()
	check(t, d.solver.Step(G.NodesToValueGrads(G.Nodes{d.w})))
}

func TestAHandleIsEncodedAsAnInterface(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		var saved bytes.Buffer
		var restored map[string]G.Value
		check(t, gob.NewEncoder(&saved).Encode(map[string]G.Value{"w": d.w.Value()}))
		check(t, gob.NewDecoder(&saved).Decode(&restored))
		d.train(t, m, 2)
		check(t, G.Let(d.w, restored["w"]))
		check(t, m.RunAll())
		wantAll(t, "the restored weight", floats(t, d.w.Value().(*tensor.Dense)), -3, 0)
		d.step(t)
		check(t, m.Let(d.w, restored["w"]))
		wantAll(t, "w", floats(t, d.w.Value()), -4, 0)
	})
}

func TestAHandleIsSummedAndMaterialized(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		sum, err := tensor.Sum(d.w.Value().(tensor.Tensor))
		check(t, err)
		wantAll(t, "the sum", floats(t, sum), -12, 0)
		d.train(t, m, 1)
		wantAll(t, "w", floats(t, tensor.Materialize(d.w.Value().(tensor.Tensor)).(*tensor.Dense)), -4, 0)
	})
}

func TestLetOfATrainedTensorLeavesAHandle(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		check(t, m.Let(d.w, d.own))
		wantAll(t, "w", floats(t, d.w.Value()), -3, 0)
	})
}

func TestNodesOfOtherGraphsFollowAWeight(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		closed := newDescent(t, d.own)
		check(t, runOnce(t, closed.ExprGraph, onCPU).Close())
		check(t, m.Download())
		o, err := fusegraph.Optimize(d.ExprGraph, onCPU)
		check(t, err)
		followers := G.Nodes{closed.w, o.Node(d.w)}
		runtime.GC()
		d.train(t, m, 1)
		for _, n := range followers {
			wantAll(t, "the handle", floats(t, n.Value()), -4, 0)
		}
		check(t, m.Download())
		for _, n := range followers {
			wantAll(t, "the tensor", floats(t, n.Value().(*tensor.Dense)), -4, 0)
		}
	})
}

func TestArithmeticOnAnAbsentValueIsAnError(t *testing.T) {
	for _, dt := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
		eachDevice(t, func(t *testing.T, device fusegraph.Option) {
			n := newNet(dt)
			w := n.input(list{0}, 2, 2)
			own, loss, solver := w.Value().(*tensor.Dense), must(G.Sum(w)), fusegraph.NewVanillaSolver(G.WithLearnRate(1))
			differentiate(t, loss, w)
			m := machine(t, n.ExprGraph, device, fusegraph.WithResident(w))
			for i, notice := range []func() error{m.RunAll, m.Close} {
				train(t, m, solver, loss, G.Nodes{w}, 1)
				_, err := tensor.Square(own, tensor.UseUnsafe())
				check(t, err)
				wantError(t, notice(), "call Download first")
				wantAll(t, "w", floats(t, w.Value()), float64(-1-i), 0)
			}
		})
	}
}

func TestEditsOfAResidentGradientReachTheSolver(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		check(t, m.RunAll())
		grad, err := d.w.Grad()
		check(t, err)
		if name := fmt.Sprintf("%T", grad); !strings.Contains(name, "Download") {
			t.Errorf("the gradient is a %s", name)
		}
		wantAll(t, "the gradient", floats(t, grad), 1, 0)
		G.ZeroValue(grad)
		d.train(t, m, 1)
		wantAll(t, "w after a zeroed sum", floats(t, d.w.Value()), -4, 0)
		wantAll(t, "the gradient after a step", floats(t, grad), 0, 0)
		check(t, grad.(tensor.Tensor).Memset(float32(2)))
		d.train(t, m, 1)
		wantAll(t, "w after a sum that the program began", floats(t, d.w.Value()), -7, 0)
	}, fusegraph.BindDualValues())

	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		grad, err := d.w.Grad()
		check(t, err)
		G.ZeroValue(grad)
		d.train(t, m, 1)
		check(t, m.RunAll())
		G.ZeroValue(grad)
		d.step(t)
		wantAll(t, "w after a zeroed gradient", floats(t, d.w.Value()), -4, 0)
		check(t, m.RunAll())
		check(t, d.w.Deriv().Value().(tensor.Tensor).Memset(float32(10)))
		d.step(t)
		wantAll(t, "w after a written gradient", floats(t, d.w.Value()), -14, 0)
	})
}

func TestGorgoniaTrainsOnAfterClose(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, m *fusegraph.Machine) {
		check(t, m.Close())
		check(t, G.NewTapeMachine(d.ExprGraph).RunAll())
		check(t, G.NewVanillaSolver(G.WithLearnRate(1)).Step(G.NodesToValueGrads(G.Nodes{d.w})))
		wantAll(t, "w", floats(t, d.own), -4, 0)
	})
}

// selfish is a learnable whose gradient is its value.
type selfish struct{ *G.Node }

func (s selfish) Grad() (G.Value, error) { return G.CloneValue(s.Value()) }

func TestALearnableMayReadItsHandle(t *testing.T) {
	eachTrained(t, func(t *testing.T, d descent, _ *fusegraph.Machine) {
		check(t, d.solver.Step([]G.ValueGrad{selfish{d.w}}))
		wantAll(t, "w", floats(t, d.w.Value()), 0, 0)
	})
}

// The graph's Read leads back to the machine.
func TestADroppedModelIsCollected(t *testing.T) {
	type model struct {
		vm   *fusegraph.Machine
		loss G.Value
	}
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		d, m := newDescent(t, nil), &model{}
		G.Read(d.loss, &m.loss)
		var err error
		m.vm, err = fusegraph.NewMachine(d.ExprGraph, append(placed(d.w), fusegraph.BindDualValues())...)
		check(t, err)
		d.train(t, m.vm, 3)
		own, dropped := d.own, weak.Make(m)
		for deadline := time.Now().Add(time.Minute); dropped.Value() != nil || resident.Find(own) != nil; time.Sleep(time.Millisecond) {
			if runtime.GC(); time.Now().After(deadline) {
				t.Fatal("the model is still held")
			}
		}
		wantAll(t, "w", floats(t, own), -3, 0)
	})
}
