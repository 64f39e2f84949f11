package tests

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

var inFP16 = fusegraph.WithPrecision(fusegraph.FP16)

// eachPlacement runs f with a function that makes no node resident, and with one that makes all it is given.
func eachPlacement(t *testing.T, f func(t *testing.T, placed func(...*G.Node) []fusegraph.Option)) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		t.Run("host", func(t *testing.T) { f(t, func(...*G.Node) []fusegraph.Option { return []fusegraph.Option{device} }) })
		t.Run("resident", func(t *testing.T) {
			f(t, func(nodes ...*G.Node) []fusegraph.Option {
				return []fusegraph.Option{device, fusegraph.WithResident(nodes...)}
			})
		})
	})
}

func differentiate(t *testing.T, cost *G.Node, wrt ...*G.Node) G.Nodes {
	t.Helper()
	grads, err := G.Grad(cost, wrt...)
	check(t, err)
	return grads
}

func (n *net) meanSquare(x, w *G.Node) *G.Node {
	return must(G.Mean(must(G.Square(must(G.Mul(x, w))))))
}

func wantAll(t *testing.T, what string, got list, want, tolerance float64) {
	t.Helper()
	wantClose(t, what, got, slices.Repeat(list{want}, len(got)), tolerance)
}

// The gradient is x²·2⁻¹⁵, so the inputs take it through 60 powers of two, from the first run on.
func TestFP16GradientsFollowTheirMagnitude(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		n := newNet(tensor.Float32)
		x, w := n.input(list{1}, 512, 8), n.input(list{0x1p-10}, 8, 512)
		factor := G.NewScalar(n.ExprGraph, n.dt, G.WithName("factor"), G.WithValue(float32(1)))
		differentiate(t, must(G.Mul(n.meanSquare(x, w), factor)), w)
		m := machine(t, n.ExprGraph, append(placed(w), inFP16)...)
		for _, f := range (list{1, 0x1p40, 0x1p-20, 0, 3, 3}) {
			check(t, G.Let(factor, float32(f)))
			check(t, m.RunAll())
			check(t, m.Download())
			wantAll(t, fmt.Sprint("the gradient with a factor of ", f), gradient(t, w), f*0x1p-15, 2e-3)
		}
	})
}

func TestFP16SumsCountEachRunOnce(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		n := newNet(tensor.Float32)
		x, w := n.input(list{1}, 64, 8), n.input(list{0.5}, 8, 8)
		differentiate(t, n.meanSquare(x, w), w)
		m, sum := machine(t, n.ExprGraph, append(placed(w), inFP16, fusegraph.BindDualValues())...), 0.0
		for _, v := range (list{0x1p-8, 0x1p-7, 1, 100, 1}) {
			check(t, G.Let(x, n.value(list{v}, 64, 8)))
			check(t, m.RunAll())
			sum += v * v
		}
		check(t, G.Let(x, n.value(list{1e5}, 64, 8)))
		wantError(t, m.RunAll(), "overflows FP16", "BF16")
		check(t, m.Download())
		wantAll(t, "the sum", gradient(t, w), sum, 1e-5)
	})
}

func TestFP16OverflowNeverReachesTheWeights(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for _, solver := range []G.Solver{G.NewAdamSolver(G.WithLearnRate(0.1)), fusegraph.NewAdamSolver(G.WithLearnRate(0.1))} {
			n := newNet(tensor.Float32)
			w := n.input(list{0.5}, 8, 8)
			differentiate(t, must(G.Sum(must(G.Square(must(G.Mul(n.input(list{100}, 8, 8), w)))))), w)
			m := runOnce(t, n.ExprGraph, append(placed(w), inFP16)...)
			check(t, m.Download())
			wantAll(t, "the gradient", gradient(t, w), 640000, 1e-3)
			check(t, solver.Step(G.NodesToValueGrads(G.Nodes{w})))
			check(t, m.Close())
			wantAll(t, "the weights", floats(t, w.Value()), 0.4, 1e-5)
		}
	})
}

func TestFP16RefusesAForwardOverflowButNotATrueInfinity(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		n := newNet(tensor.Float32)
		x, w := n.input(list{1}, 8, 8), n.input(list{16}, 8, 8)
		h := must(G.Mul(x, w))
		G.WithName("hidden")(h)
		y := must(G.Log(must(G.Mul(h, n.input(list{0x1p-10}, 8, 8)))))
		m := runOnce(t, n.ExprGraph, append(placed(w, y), inFP16)...)
		check(t, G.Let(x, n.value(list{1000}, 8, 8)))
		wantError(t, m.RunAll(), `"hidden" overflows FP16`, "1.28e+05", "BF16")
		check(t, m.Download())
		wantAll(t, "the result after the refusal", floats(t, y.Value()), 0, 0)

		check(t, G.Let(x, n.value(list{0}, 8, 8)))
		check(t, m.RunAll())
		check(t, m.Download())
		if got := floats(t, y.Value())[0]; !math.IsInf(got, -1) {
			t.Errorf("the logarithm of 0 is %v", got)
		}
	})
}

func TestFP16SeesAnOverflowThatAnActivationHides(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		n := newNet(tensor.Float32)
		x := named("prices", n.input(list{1e5}, 8, 8))
		y := must(G.Sigmoid(must(G.Mul(x, n.input(list{0x1p-20}, 8, 8)))))
		m := machine(t, n.ExprGraph, append(placed(x, y), inFP16)...)
		wantError(t, m.RunAll(), `"prices" overflows FP16`)
		check(t, G.Let(x, n.value(list{0}, 8, 8)))
		check(t, m.RunAll())

		n = newNet(tensor.Float32)
		x = n.input(list{0x1p17}, 8)
		y = must(G.Tanh(n.times(x, 0x1p-17)))
		runOnce(t, n.ExprGraph, append(placed(x), inFP16)...)
		wantAll(t, "with no matmul", floats(t, y.Value()), math.Tanh(1), 1e-6)
	})
}

// Each graph is judged by itself in float32.
func TestFP16GradientsOfAllKinds(t *testing.T) {
	layers := func(n *net) (x, y *G.Node, weights G.Nodes) {
		x, weights = n.random(1, 32, 16), G.Nodes{n.random(0.2, 16, 16), n.random(0.2, 16, 16)}
		return x, must(G.Mul(must(G.Tanh(must(G.Mul(x, weights[0])))), weights[1])), weights
	}
	times := func(n *net, cost *G.Node, factor float64) *G.Node { return must(G.Mul(cost, n.constant(factor))) }
	for name, build := range map[string]func(*testing.T, *net) G.Nodes{
		"a small seed": func(t *testing.T, n *net) G.Nodes {
			_, y, weights := layers(n)
			seed := n.random(1e-9, 32, 16)
			_, err := G.Backpropagate(G.Nodes{y}, G.Nodes{seed}, weights)
			check(t, err)
			return append(weights, seed)
		},
		"costs far apart": func(t *testing.T, n *net) G.Nodes {
			x, a, b := n.random(1, 32, 16), n.random(1, 16, 16), n.random(1, 16, 16)
			differentiate(t, times(n, n.meanSquare(x, a), 1e-9), a)
			differentiate(t, times(n, n.meanSquare(x, b), 1e7), b)
			return G.Nodes{a, b}
		},
		"a layer of zeros": func(t *testing.T, n *net) G.Nodes {
			_, y, weights := layers(n)
			last := n.input(list{0}, 16, 16)
			differentiate(t, times(n, must(G.Mean(must(G.Mul(y, last)))), 1e-6), append(weights, last)...)
			return append(weights, last)
		},
		"a gradient that is computed with": func(t *testing.T, n *net) G.Nodes {
			_, y, weights := layers(n)
			grads := differentiate(t, times(n, must(G.Mean(must(G.Square(y)))), 1e-6), weights...)
			norm := n.input(list{0}, 16, 16)
			G.Set(norm, must(G.Abs(grads[0])))
			return append(weights, norm)
		},
		"a penalty": func(t *testing.T, n *net) G.Nodes {
			x, w := n.random(1, 32, 16), n.random(0.2, 16, 16)
			slope := differentiate(t, must(G.Sum(must(G.Tanh(must(G.Mul(x, w)))))), x)[0]
			differentiate(t, times(n, must(G.Mean(must(G.Square(slope)))), 1e-6), w)
			return G.Nodes{w}
		},
	} {
		results := func(t *testing.T, placed func(...*G.Node) []fusegraph.Option, p fusegraph.Precision) (all []list) {
			n := newNet(tensor.Float32)
			nodes := build(t, n)
			check(t, runOnce(t, n.ExprGraph, append(placed(nodes...), fusegraph.WithPrecision(p))...).Download())
			for _, w := range nodes {
				if w.Deriv() == nil {
					all = append(all, floats(t, w.Value()))
				} else {
					all = append(all, gradient(t, w))
				}
			}
			return all
		}
		t.Run(name, func(t *testing.T) {
			want := results(t, func(...*G.Node) []fusegraph.Option { return []fusegraph.Option{onCPU} }, fusegraph.Native)
			eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
				for i, got := range results(t, placed, fusegraph.FP16) {
					wantClose(t, fmt.Sprint("result ", i), got, want[i], 4e-3)
				}
			})
		})
	}
}

func TestFP16ScalesTheLossOnAMesh(t *testing.T) {
	for _, apart := range (list{1, 0x1p40}) { // the second needs float32
		for _, split := range [][2][]string{{{"dp", ""}, {"", ""}}, {{"", ""}, {"", "dp"}}, {{"", "dp"}, {"dp", ""}}} {
			n := newNet(tensor.Float32)
			x, a, b := n.input(list{0x1p-4}, 512, 8), n.input(list{0x1p-10}, 8, 512), n.input(list{0x1p-9}, 8, 512)
			differentiate(t, must(G.Add(n.meanSquare(x, a), must(G.Mul(n.meanSquare(x, b), n.constant(apart))))), a, b)
			m := runOnce(t, n.ExprGraph, onCPU, inFP16, fusegraph.BindDualValues(), fusegraph.WithResident(a, b),
				fusegraph.WithMeshAxis("dp", 2), fusegraph.WithSharding(x, split[0]...), fusegraph.WithSharding(a, split[1]...))
			check(t, m.RunAll())
			check(t, m.Download())
			wantAll(t, "a's sum", gradient(t, a), 0x1p-22, 2e-3)
			wantAll(t, "b's sum", gradient(t, b), apart*0x1p-21, 2e-3)
		}
	}
}

func TestFP16ScalesTheGradientsOfOptimizedNodes(t *testing.T) {
	n := newNet(tensor.Float32)
	x, a, b := n.input(list{1}, 8, 8), n.input(list{0.25}, 8, 8), n.input(list{0.5}, 8, 8)
	gated := must(G.HadamardProd(must(G.Rectify(must(G.Mul(x, a)))), must(G.Mul(x, b))))
	differentiate(t, must(G.Mul(must(G.Sum(gated)), n.constant(0x1p-40))), a, b)
	o, err := fusegraph.Optimize(n.ExprGraph, onCPU, inFP16)
	check(t, err)
	defer o.Close()
	vm := G.NewTapeMachine(o.Graph, G.BindDualValues(o.Node(a), o.Node(b)))
	defer vm.Close()
	check(t, vm.RunAll())
	wantAll(t, "the gradient", gradient(t, o.Node(a)), 0x1p-35, 1e-3)
}
