package tests

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func eachNarrowPrecision(t *testing.T, f func(t *testing.T, n *net, open func(resident G.Nodes, more ...fusegraph.Option) *fusegraph.Machine)) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for _, p := range []fusegraph.Precision{fusegraph.BF16, fusegraph.FP16, fusegraph.FP8} {
			t.Run(p.String(), func(t *testing.T) {
				n := newNet(tensor.Float32)
				f(t, n, func(resident G.Nodes, more ...fusegraph.Option) *fusegraph.Machine {
					return machine(t, n.ExprGraph, append(append(placed(resident...), more...), fusegraph.WithPrecision(p))...)
				})
			})
		}
	})
}

// settle takes a step that changes nothing, after which sums of gradients stay on the device.
func settle(t *testing.T, m *fusegraph.Machine, weights ...*G.Node) {
	check(t, m.RunAll())
	check(t, fusegraph.NewVanillaSolver(G.WithLearnRate(0)).Step(G.NodesToValueGrads(weights)))
}

func TestSumsOfGradientsKeepFloat32(t *testing.T) {
	eachNarrowPrecision(t, func(t *testing.T, n *net, open func(G.Nodes, ...fusegraph.Option) *fusegraph.Machine) {
		w := n.input(list{0.1}, 8, 8)
		differentiate(t, must(G.Sum(must(G.Mul(n.input(list{0.125}, 8, 8), w)))), w)
		m := open(G.Nodes{w}, fusegraph.BindDualValues())
		settle(t, m, w)
		for range 2101 {
			check(t, m.RunAll())
		}
		check(t, m.Download())
		wantAll(t, "the sum", gradient(t, w), 2101, 0)
		check(t, m.Close())
		wantAll(t, "the weight", floats(t, w.Value()), float64(float32(0.1)), 0)
	})
}

// The first run has a plan of its own, since it has no sum to add to. Both must round the scatter alike.
func TestEqualRunsAddEqualGradients(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		rows, w, bias := n.random(1, 3, 8), n.random(1, 8, 8), n.random(1, 4, 8)
		table := must(G.Concat(0, rows, must(G.Add(must(G.Mul(n.random(1, 4, 8), w)), bias))))
		ids := G.NewVector(n.ExprGraph, G.Int, G.WithShape(12), G.WithValue(tensor.New(tensor.WithBacking([]int{0, 1, 0, 2, 5, 1, 0, 5, 3, 2, 6, 4}))))
		weights := G.Nodes{rows, w, bias}
		differentiate(t, must(G.Sum(must(G.HadamardProd(must(G.ByIndices(table, ids, 0)), n.random(1, 12, 8))))), weights...)
		m := machine(t, n.ExprGraph, device, fusegraph.WithPrecision(fusegraph.BF16), fusegraph.WithResident(weights...), fusegraph.BindDualValues(), fusegraph.WithDeterministic())
		var sums [2]list
		for run := range sums {
			check(t, m.RunAll())
			check(t, m.Download())
			for _, weight := range weights {
				sums[run] = append(sums[run], gradient(t, weight)...)
			}
		}
		wantClose(t, "the sum of two gradients", sums[1], generate(len(sums[0]), func(i int) float64 { return 2 * sums[0][i] }), 1e-6)
	})
}

// The new value is also an operand of a matmul and a resident result, either of which would round it.
func TestSetTargetsKeepFloat32(t *testing.T) {
	eachNarrowPrecision(t, func(t *testing.T, n *net, open func(G.Nodes, ...fusegraph.Option) *fusegraph.Machine) {
		a, count := n.input(list{1}, 8, 8), n.input(list{4096}, 8)
		decayed := must(G.Mul(a, n.constant(0.999)))
		must(G.Mul(decayed, a))
		G.Set(a, must(G.Add(decayed, n.input(list{0}, 8, 8))))
		next := must(G.Add(count, n.constant(1)))
		G.Set(count, next)
		m := open(G.Nodes{a, count, next})
		for range 500 {
			check(t, m.RunAll())
		}
		check(t, m.Close())
		wantAll(t, "the average", floats(t, a.Value()), math.Pow(0.999, 500), 1e-4)
		wantAll(t, "the count", floats(t, count.Value()), 4596, 0)
	})
}

func TestAResultThatIsFedBackKeepsFloat32(t *testing.T) {
	eachNarrowPrecision(t, func(t *testing.T, n *net, open func(G.Nodes, ...fusegraph.Option) *fusegraph.Machine) {
		a := n.input(list{1}, 8)
		next := must(G.Mul(a, n.constant(0.9998)))
		m := open(G.Nodes{a, next})
		for range 500 {
			check(t, m.RunAll())
			check(t, m.Download())
			check(t, G.Let(a, n.value(floats(t, next.Value()), 8)))
		}
		wantAll(t, "the state", floats(t, a.Value()), math.Pow(0.9998, 500), 1e-4)
	})
}

// The first run rounds nothing either. That holds for a large state too, where it goes through the host.
func TestAStateKeepsFloat32BeforeItIsFirstFedBack(t *testing.T) {
	eachNarrowPrecision(t, func(t *testing.T, n *net, open func(G.Nodes, ...fusegraph.Option) *fusegraph.Machine) {
		small, large := n.input(list{1000.25}, 8, 8), n.input(list{1000.25}, 1<<15)
		next := must(G.Add(small, must(G.Mul(n.input(list{0.125}, 8, 8), n.input(list{0.125}, 8, 8)))))
		later := must(G.Add(large, n.constant(0.125)))
		m := open(G.Nodes{small, next, large})
		for run := range 3 {
			check(t, m.RunAll())
			for state, result := range map[*G.Node]*G.Node{small: next, large: later} {
				wantAll(t, "the state", floats(t, result.Value()), 1000.375+0.125*float64(run), 0)
				check(t, G.Let(state, result.Value()))
			}
		}
	})
}

// The matmul rounds its own operand, and the first run the state too. Later ones must not lose their small steps.
func TestAStateThatFeedsAMatMulKeepsItsSmallSteps(t *testing.T) {
	eachNarrowPrecision(t, func(t *testing.T, n *net, open func(G.Nodes, ...fusegraph.Option) *fusegraph.Machine) {
		a := n.input(list{1}, 8, 8)
		next := must(G.Add(a, must(G.Mul(a, n.input(list{0x1p-14}, 8, 8)))))
		m := open(G.Nodes{a, next})
		for range 200 {
			check(t, m.RunAll())
			check(t, m.Download())
			check(t, G.Let(a, next.Value()))
		}
		wantAll(t, "the state", floats(t, a.Value()), math.Pow(1+0x1p-11, 200), 2e-3)
	})
}
