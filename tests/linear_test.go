package tests

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// Without its StopGradient, the gate would be recognized as SiLU.
func TestStopGradientCountsAsAConstant(t *testing.T) {
	values := []float64{-1, 0.5, 2, 0.25}
	stop := func(x *G.Node) *G.Node { return must(nn.StopGradient(x)) }
	models := map[string]struct {
		build    func(x *G.Node) *G.Node
		gradient func(x float64) float64
	}{
		"gate": {
			func(x *G.Node) *G.Node { return must(G.HadamardProd(x, must(G.Sigmoid(stop(x))))) },
			func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
		},
		"straight through": {
			func(x *G.Node) *G.Node { return must(G.Square(must(G.Add(x, stop(must(G.Sub(must(G.Tanh(x)), x))))))) },
			func(x float64) float64 { return 2 * math.Tanh(x) },
		},
		"shared": {
			func(x *G.Node) *G.Node { h := must(G.Exp(x)); return must(G.HadamardProd(h, stop(h))) },
			func(x float64) float64 { return math.Exp(2 * x) },
		},
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for name, model := range models {
			for _, machine := range []string{"fusegraph", "tape", "lisp", "optimized"} {
				k := optest.NewKit(tensor.Float64)
				g, x := k.Graph, k.Given(values, 2, 2)
				cost := must(G.Sum(model.build(x)))
				if machine == "optimized" {
					o, err := fusegraph.Optimize(g, device)
					check(t, err)
					t.Cleanup(func() { check(t, o.Close()) })
					g, x, cost = o.Graph, o.Node(x), o.Node(cost)
				}
				if machine != "lisp" {
					_, err := G.Grad(cost, x)
					check(t, err)
				}
				switch machine {
				case "fusegraph":
					runOnce(t, g, device)
				case "lisp":
					check(t, G.NewLispMachine(g).RunAll())
				default:
					check(t, G.NewTapeMachine(g).RunAll())
				}
				want := make([]float64, len(values))
				for i, v := range values {
					want[i] = model.gradient(v)
				}
				optest.Same(t, name+" on "+machine, optest.Grad(t, x), want, 1e-12)
			}
		}
	})
}

func TestLinearAndEmbeddingPlanAsStockOpsDo(t *testing.T) {
	launches := func(t *testing.T, device fusegraph.Option, stock bool) int {
		k := optest.NewKit(tensor.Float32)
		table, w, bias, ids := k.Var(40, 32), k.Var(48, 32), k.Var(1, 48), make([]float64, 16)
		var y *G.Node
		if stock {
			y = must(G.Mul(must(G.ByIndices(table, k.Ints(ids, 16), 0)), must(G.Transpose(w))))
			y = must(G.BroadcastAdd(y, bias, nil, []byte{0}))
		} else {
			y = must(nn.Linear(must(nn.Embedding(table, k.Ints(ids, 2, 8))), w, bias))
		}
		_, err := G.Grad(must(G.Mean(must(nn.GELU(y)))), k.Variables...)
		check(t, err)
		m, err := fusegraph.NewMachine(k.Graph, device)
		check(t, err)
		defer func() { check(t, m.Close()) }()
		return m.Report().Launches
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		if got, want := launches(t, device, false), launches(t, device, true); got > want || got == 0 {
			t.Errorf("got %d launches, and %d from stock ops", got, want)
		}
	})
}
