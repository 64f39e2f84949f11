package tests

import (
	"fmt"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

func stockSolvers() []G.Solver {
	rate := G.WithLearnRate(1e-3)
	return []G.Solver{
		G.NewVanillaSolver(rate), G.NewMomentum(rate), G.NewRMSPropSolver(rate), G.NewAdamSolver(rate),
		G.NewAdamW(rate), G.NewAdaGradSolver(), G.NewBarzilaiBorweinSolver(rate),
	}
}

// A script's letters are: r, run; d, Download; c, Close and open another machine; S, a step of Gorgonia's
// solver and F one of ours, on both weights; s and f, the same on the first weight and on the second.
func TestStockSolversWorkOnResidentWeightsInAnyOrder(t *testing.T) {
	scripts := []string{
		"rSrSrS",
		strings.Repeat("r", 40) + "SrrrrSrS",
		"rfrfrfrsrfrsrfs",
		"rFrFrdSrSrrrS",
		"rFrFdrrrrSrS",
		"rFrFcrrrrSrS",
		"rSrFrFrdSrSrFdrS",
		strings.Repeat("rf", 12) + "rdsrfrs",
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		play := func(script string, stock G.Solver, resident int, more ...fusegraph.Option) list {
			m, ours := newRegression(t), fusegraph.NewVanillaSolver(G.WithLearnRate(1e-3))
			options := append(more, device, fusegraph.WithResident(m.weights[:resident]...))
			vm, model := machine(t, m.ExprGraph, options...), G.NodesToValueGrads(m.weights[:2])
			for _, action := range script {
				check(t, map[rune]func() error{
					'r': func() error { return vm.RunAll() },
					'd': func() error { return vm.Download() },
					'c': func() error { defer func() { vm = machine(t, m.ExprGraph, options...) }(); return vm.Close() },
					'S': func() error { return stock.Step(model) },
					'F': func() error { return ours.Step(model) },
					's': func() error { return stock.Step(model[:1]) },
					'f': func() error { return ours.Step(model[1:]) },
				}[action]())
			}
			return m.values(t)
		}
		for _, script := range scripts {
			for sums, more := range [][]fusegraph.Option{nil, {fusegraph.BindDualValues()}} {
				for i, stock := range stockSolvers() {
					wantClose(t, fmt.Sprintf("the weights after %s by a %T, sums %d", script, stock, sums),
						play(script, stock, 2, more...), play(script, stockSolvers()[i], 0, more...), 1e-12)
				}
			}
		}
	})
}

// The sum was left on the device for a weight that has been replaced since.
func TestAValidationRunBringsHomeTheSumOfAWeightThatIsThere(t *testing.T) {
	eachDescent(t, func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine) {
		trainer := open(fusegraph.BindDualValues())
		for _, eval := range []*fusegraph.Machine{open(fusegraph.EvalMode()), machine(t, d.ExprGraph, onCPU, fusegraph.EvalMode())} {
			d.train(t, trainer, 2)
			check(t, trainer.RunAll())
			check(t, G.Let(d.w, d.value(list{5}, 2, 2)))
			train(t, eval, G.NewMomentum(G.WithLearnRate(1)), d.loss, G.Nodes{d.w}, 1)
			check(t, trainer.RunAll())
			wantAll(t, "the loss", floats(t, d.loss.Value()), 16, 0)
		}
	})
}

func TestRunsThatRepeatOnResidentInputsMoveNothing(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, repeats := range []bool{false, true} {
			d := newDescent(t, nil)
			m := machine(t, d.ExprGraph, device, fusegraph.WithResident(d.w, d.x))
			for range 5 {
				if check(t, m.RunAll()); !repeats {
					check(t, G.Let(d.x, d.value(list{1}, 2, 2)))
				}
			}
			grad, err := d.w.Grad()
			if check(t, err); strings.Contains(fmt.Sprintf("%T", grad), "Download") != repeats {
				t.Errorf("repeats is %v, and the gradient is a %T", repeats, grad)
			}
			if repeats {
				check(t, m.Download())
			}
			check(t, G.NewVanillaSolver(G.WithLearnRate(1)).Step(G.NodesToValueGrads(G.Nodes{d.w})))
			train(t, m, G.NewVanillaSolver(G.WithLearnRate(1)), d.loss, G.Nodes{d.w}, 2)
			wantAll(t, "w", floats(t, d.w.Value()), -3, 0)
		}
	})
}
