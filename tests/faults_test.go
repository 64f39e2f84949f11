package tests

import (
	"flag"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

var exhaust = flag.Bool("exhaust", false, "let a test take all of the GPU's memory")

// Each fault strikes another machine on the same weights, while the newest ones are only on the device.
func TestFaultsLoseNoWeights(t *testing.T) {
	_, want := stockTraining(t, G.NewAdamSolver(), 6)
	panics := &optest.UserOp{Name: "panics", Operands: 1, Forward: func(...G.Value) (G.Value, error) { panic("a slip") }}
	for message, fault := range map[string]func(n *net, w *G.Node){
		"a slip":       func(_ *net, w *G.Node) { must(G.Neg(must(G.ApplyOp(panics, must(G.Exp(w)))))) },
		"has no value": func(n *net, w *G.Node) { must(G.Add(w, n.unbound("unbound", 3, 4))) },
		"7": func(n *net, w *G.Node) {
			must(G.ByIndices(w, G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{0, 7}))), 0))
		},
		"smaller batch or model": func(n *net, w *G.Node) {
			tall := n.input(list{1}, 1<<20, 3)
			must(G.Mul(must(G.Mul(must(G.Mul(tall, w)), n.input(list{1}, 4, 1<<20))), tall))
		},
	} {
		t.Run(message, func(t *testing.T) {
			eachDevice(t, func(t *testing.T, device fusegraph.Option) {
				m, solver := newRegression(t), fusegraph.NewAdamSolver()
				vm := machine(t, m.ExprGraph, device, fusegraph.WithResident(m.weights...))
				train(t, vm, solver, m.loss, m.weights, 3)

				n := newNet(tensor.Float64)
				w := G.NodeFromAny(n.ExprGraph, m.weights[0].Value(), G.WithName("w"))
				fault(n, w)
				other, err := fusegraph.NewMachine(n.ExprGraph, device, fusegraph.WithResident(w))
				if err == nil {
					err = other.RunAll()
				}
				wantError(t, err, message)
				check(t, other.Close())

				train(t, vm, solver, m.loss, m.weights, 3)
				check(t, vm.Close())
				wantError(t, vm.RunAll(), "closed")
				wantClose(t, "the weights", m.values(t), want, 1e-12)
			})
		})
	}
}

// The card is full before each call, and gives back a little after each failure.
func TestTrainingSurvivesAFullGPU(t *testing.T) {
	needGPU(t)
	if !*exhaust {
		t.Skip("it takes all of the GPU's memory; pass -exhaust")
	}
	weights := func(call func(func() error)) (all list) {
		m := newTransformer(tensor.Float32, dims{batch: 2, length: 64, heads: 4, kvHeads: 4, head: 64, ffn: 4096, window: 9, layers: 1, dropout: 0.1}, true)
		solver := fusegraph.NewAdamSolver()
		var vm *fusegraph.Machine
		call(func() (err error) {
			vm, err = fusegraph.NewMachine(m.ExprGraph, fusegraph.WithDevice("cuda"), fusegraph.WithResident(m.weights...),
				fusegraph.WithSeed(1), fusegraph.WithDeterministic())
			return err
		})
		for range 3 {
			call(vm.RunAll)
			call(func() error { return solver.Step(G.NodesToValueGrads(m.weights)) })
		}
		call(vm.Close)
		check(t, solver.Close())
		for _, w := range m.weights {
			all = append(all, floats(t, w.Value())...)
		}
		return all
	}
	want := weights(func(f func() error) { check(t, f()) })

	card, err := cuda.Open(0)
	check(t, err)
	var taken []target.Memory
	release := func() {
		check(t, taken[len(taken)-1].Free())
		taken = slices.Delete(taken, len(taken)-1, len(taken))
	}
	t.Cleanup(func() {
		for len(taken) > 0 {
			release()
		}
	})
	take := func(bytes int) bool {
		memory, err := card.Alloc(bytes)
		if err == nil {
			taken = append(taken, memory)
		}
		return err == nil
	}
	for take(1 << 30) {
	}
	release()
	failures := 0
	got := weights(func(f func() error) {
		for take(2 << 20) {
		}
		for err := f(); err != nil; err = f() {
			if wantError(t, err, "memory"); t.Failed() || len(taken) == 0 {
				t.FailNow()
			}
			failures++
			release()
		}
	})
	if t.Log(failures, "calls ran out of memory"); failures == 0 {
		t.Error("want at least one")
	}
	wantClose(t, "the weights", got, want, 0)
}
