package tests

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// bowl returns the weights after some steps on the sum of cosh(w), and calls between after each.
func bowl(t *testing.T, solver G.Solver, steps int, placed func(...*G.Node) []fusegraph.Option, between func()) list {
	n := newNet(tensor.Float64)
	w := n.input(list{1, -0.5}, 2)
	loss := must(G.Sum(must(G.Add(must(G.Exp(w)), must(G.Exp(must(G.Neg(w))))))))
	differentiate(t, loss, w)
	m := machine(t, n.ExprGraph, placed(w)...)
	for range steps {
		train(t, m, solver, loss, G.Nodes{w}, 1)
		between()
	}
	return floats(t, w.Value())
}

func TestMoreSolversHaveStockArithmetic(t *testing.T) {
	onHost := func(...*G.Node) []fusegraph.Option { return []fusegraph.Option{onCPU} }
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		opts := []G.SolverOpt{G.WithLearnRate(0.1), G.WithClip(0.4)}
		for name, pair := range map[string][2]G.Solver{
			"Momentum":         {G.NewMomentum(opts...), fusegraph.NewMomentum(opts...)},
			"AdaGrad":          {G.NewAdaGradSolver(), fusegraph.NewAdaGradSolver()},
			"Barzilai-Borwein": {G.NewBarzilaiBorweinSolver(opts...), fusegraph.NewBarzilaiBorweinSolver(opts...)},
		} {
			wantClose(t, name, bowl(t, pair[1], 3, placed, func() {}), bowl(t, pair[0], 3, onHost, func() {}), 1e-12)
		}
	})
}

// Gorgonia's Momentum penalizes the velocity, and its AdaGrad takes no option.
func TestSolversDoWhatTheirOptionsSay(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		w, velocity := 1.0, 0.0
		momentum, keep, l2 := fusegraph.NewMomentum(G.WithLearnRate(0.1)), 0.9, 0.0
		got := bowl(t, momentum, 3, placed, func() {
			velocity = keep*velocity - 0.1*(2*math.Sinh(w)+l2*w)
			w, keep, l2 = w+velocity, keep/2, l2+0.5
			momentum.Set(G.WithMomentum(keep), G.WithL2Reg(l2))
		})
		wantClose(t, "Momentum", got[:1], list{w}, 1e-12)
		wantClose(t, "AdaGrad", bowl(t, fusegraph.NewAdaGradSolver(G.WithLearnRate(0.25)), 1, placed, func() {}), list{0.75, -0.25}, 1e-7)
	})
}
