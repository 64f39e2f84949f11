package tests

import (
	"fmt"
	"runtime"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// The weights are large enough to be pinned, streamed, and updated across the bus. Every write must still be seen.
func TestLargeWeightsOnTheHostAreTheTruth(t *testing.T) {
	const width, steps, rate = 384, 14, 0x1p-4
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, adds := range []bool{true, false} {
			t.Run(fmt.Sprint("BindDualValues ", adds), func(t *testing.T) {
				n := newNet(tensor.Float32)
				index := G.NewVector(n.ExprGraph, tensor.Int, G.WithShape(1), G.WithName("index"), G.WithInit(G.Zeroes()))
				cost, weights := must(G.Sum(must(G.ByIndices(n.random(1, 4), index, 0)))), G.Nodes{}
				var want []list
				for range 4 { // the gradient of each is twice itself
					w := n.random(1, width, width)
					cost, weights, want = must(G.Add(cost, must(G.Sum(must(G.Square(w)))))), append(weights, w), append(want, floats(t, w.Value()))
				}
				_, err := G.Grad(cost, weights...)
				check(t, err)
				opts := []fusegraph.Option{device}
				if adds {
					opts = append(opts, fusegraph.BindDualValues(weights...))
				}
				m, solver := machine(t, n.ExprGraph, opts...), fusegraph.NewVanillaSolver(G.WithLearnRate(rate))
				defer solver.Close()
				for step := range steps {
					if step == 9 {
						check(t, G.Let(weights[0], n.value(want[0], width, width)))
					}
					runs := 1 + step%2
					for range runs {
						check(t, m.RunAll())
					}
					index.Value().Data().([]int)[0] = 7
					wantError(t, m.RunAll(), "7")
					index.Value().Data().([]int)[0] = 0
					for k, w := range weights {
						sum := make(list, len(want[k]))
						for i, x := range want[k] {
							if sum[i] = 2 * x; adds {
								sum[i] *= float64(runs)
							}
						}
						wantClose(t, fmt.Sprint("a gradient in step ", step), gradient(t, w), sum, 1e-5)
						grad, err := w.Grad()
						check(t, err)
						grad.Data().([]float32)[step], sum[step] = 3, 3
						w.Value().Data().([]float32)[2*step], want[k][2*step] = -1, -1
						for i := range sum {
							want[k][i] -= rate * sum[i]
						}
					}
					check(t, solver.Step(G.NodesToValueGrads(weights)))
					for k, w := range weights {
						wantClose(t, fmt.Sprint("a weight after step ", step), floats(t, w.Value()), want[k], 1e-5)
						wantClose(t, "its gradient", gradient(t, w), make(list, width*width), 0)
					}
				}
			})
		}
	})
}

// The card and the cores each update a part of so large a weight. Its moments must follow
// wherever it goes: to other memory, onto the card as a whole, and back.
func TestAWeightThatIsDividedKeepsItsMoments(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	const length = 300_001
	trained := func(t *testing.T, device fusegraph.Option, solver G.Solver, more ...fusegraph.Option) list {
		n := newNet(tensor.Float32)
		w := n.random(1, length)
		differentiate(t, must(G.Sum(must(G.Sin(w)))), w)
		for _, resident := range []G.Nodes{nil, nil, {w}, nil} {
			check(t, G.Let(w, n.value(floats(t, w.Value()), length)))
			m := machine(t, n.ExprGraph, append(more, device, fusegraph.WithResident(resident...))...)
			for range 6 {
				check(t, m.RunAll())
				check(t, solver.Step(G.NodesToValueGrads(G.Nodes{w})))
			}
			check(t, m.Close())
		}
		return floats(t, w.Value())
	}
	needGPU(t)
	want := trained(t, fusegraph.WithDevice("cpu"), G.NewMomentum(G.WithLearnRate(0.05)))
	for _, more := range [][]fusegraph.Option{{fusegraph.BindDualValues()}, nil} {
		solver := fusegraph.NewMomentum(G.WithLearnRate(0.05))
		wantClose(t, "the weight", trained(t, fusegraph.WithDevice("cuda"), solver, more...), want, 1e-5)
		check(t, solver.Close())
	}
}

// A run may take over a gradient's memory only once a solver has used that up.
func TestAGradientThatIsKeptStaysAsItWas(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		w := n.input(list{0}, 2, 2)
		_, err := G.Grad(must(G.Sum(must(G.Square(w)))), w)
		check(t, err)
		m := machine(t, n.ExprGraph, device)
		var kept []G.Value
		for run := range 5 {
			w.Value().Data().([]float32)[0] = float32(run + 1)
			check(t, m.RunAll())
			grad, err := w.Grad()
			check(t, err)
			kept = append(kept, grad)
		}
		for run, grad := range kept {
			wantClose(t, fmt.Sprint("the gradient of run ", run), floats(t, grad), list{float64(2 * (run + 1)), 0, 0, 0}, 0)
		}
	})
}
