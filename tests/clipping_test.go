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

// clippedByHand scales the gradients on the host, and gives each part of the model a solver of its own.
type clippedByHand struct {
	t     *testing.T
	most  float64
	parts []G.Solver // the last has all the rest
	norms *list
}

func (c clippedByHand) Step(model []G.ValueGrad) error {
	norm := 0.0
	for _, w := range model {
		for _, g := range gradient(c.t, w.(*G.Node)) {
			norm = math.Hypot(norm, g)
		}
	}
	*c.norms = append(*c.norms, norm)
	for _, w := range model {
		switch grad, _ := w.Grad(); grad := grad.(type) {
		case *G.F64:
			*grad *= G.F64(min(c.most/(norm+1e-6), 1))
		case *tensor.Dense:
			_, err := tensor.Mul(grad, min(c.most/(norm+1e-6), 1), tensor.UseUnsafe())
			check(c.t, err)
		}
	}
	check(c.t, c.parts[0].Step(model[:1]))
	return c.parts[1].Step(model[1:])
}

func TestClippingAndGroupsMatchThoseDoneByHand(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for i, open := range []func(...G.SolverOpt) *fusegraph.Solver{fusegraph.NewVanillaSolver, fusegraph.NewRMSPropSolver, fusegraph.NewAdamW} {
			var norms list
			reference, m := newRegression(t), newRegression(t)
			base, own := []G.SolverOpt{G.WithLearnRate(0.02), G.WithL2Reg(0.1)}, []G.SolverOpt{G.WithL2Reg(0), G.WithRho(0.5)}
			first, rest, solver := open(slices.Concat(base, own)...), open(base...), open(base...)
			solver.SetGroup(m.weights[:2], G.WithLearnRate(9))
			solver.SetGroup(m.weights[1:2])
			byHand, vm := machine(t, reference.ExprGraph, onCPU, fusegraph.BindDualValues()), machine(t, m.ExprGraph, append(placed(m.weights...), fusegraph.BindDualValues())...)
			for step, most := range (list{1, 1e3, 0.1, math.Inf(1)}) {
				for _, s := range []*fusegraph.Solver{first, rest, solver} {
					s.Set(G.WithLearnRate(0.02 / float64(1+step)))
				}
				solver.SetGroup(m.weights[:1], own...)
				solver.SetClipNorm(most)
				check(t, byHand.RunAll())
				check(t, vm.RunAll())
				train(t, byHand, clippedByHand{t, most, []G.Solver{first, rest}, &norms}, reference.loss, reference.weights, 1)
				train(t, vm, solver, m.loss, m.weights, 1)
				norm, err := solver.GradNorm()
				check(t, err)
				wantClose(t, "the norm", list{norm}, norms[step:], 1e-12)
			}
			wantClose(t, "a value from before the step", floats(t, m.y.Value()), floats(t, reference.y.Value()), 1e-10)
			wantClose(t, fmt.Sprint("the weights of solver ", i), m.values(t), reference.values(t), 1e-12)
		}
	})
}

func TestTheNormIsThatOfWholeGradientsOnAMesh(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		var seen [2]list
		for i := range seen {
			p, solver := newTwoLayers(6).trained(t), fusegraph.NewVanillaSolver(G.WithLearnRate(1))
			options := []fusegraph.Option{device, fusegraph.WithResident(p.weights...), twoRanks, fusegraph.WithSharding(p.weights[0], "", "x")}
			vm := machine(t, p.ExprGraph, options[:2+2*i]...)
			solver.SetClipNorm(0.1)
			seen[i] = train(t, vm, solver, p.cost, p.weights, 3)
			norm, err := solver.GradNorm()
			check(t, err)
			seen[i] = append(seen[i], norm)
			check(t, solver.Close())
		}
		wantClose(t, "the losses and the norm", seen[1], seen[0], 1e-12)
	})
}

func TestABadNormOrBoundFailsTheStep(t *testing.T) {
	eachDescent(t, func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine) {
		m, model := open(), G.NodesToValueGrads(G.Nodes{d.w, d.w})
		d.train(t, m, 1)
		_, err := d.solver.GradNorm()
		wantError(t, err, "SetClipNorm")
		d.solver.SetClipNorm(1)
		check(t, m.RunAll())
		check(t, d.solver.Step(model))
		check(t, G.Let(d.x, d.value(list{math.NaN()}, 2, 2)))
		check(t, m.RunAll())
		wantError(t, d.solver.Step(model), "norm", "NaN")
		wantAll(t, "w", floats(t, d.w.Value()), -1.5, 1e-6)
		d.solver.SetClipNorm(-1)
		wantError(t, d.solver.Step(model), "SetClipNorm", "-1")
	})
	for _, spoil := range []func(*fusegraph.Solver){
		func(s *fusegraph.Solver) { s.SetGroup(G.Nodes{nil}) }, func(s *fusegraph.Solver) { s.SetGroup(newRegression(t).weights, nil) },
	} {
		s := fusegraph.NewAdamSolver()
		spoil(s)
		wantError(t, s.Step(nil), "SetGroup", "nil")
	}
}

func TestAGroupFollowsItsTensors(t *testing.T) {
	first := newDescent(t, nil)
	solver, later := first.solver, newDescent(t, first.own)
	solver.SetGroup(G.Nodes{first.w}, G.WithLearnRate(3))
	solver.SetClipNorm(100)
	check(t, machine(t, first.ExprGraph, onCPU).RunAll())
	check(t, solver.Step([]G.ValueGrad{struct{ *G.Node }{first.w}}))
	check(t, machine(t, later.ExprGraph, onCPU).RunAll())
	check(t, solver.Step([]G.ValueGrad{later.w}))
	wantClose(t, "the weight", floats(t, first.own), list{-6, -6, -6, -6}, 0)
	solver.SetGroup(G.Nodes{later.w}, G.WithLearnRate(4))
	check(t, machine(t, first.ExprGraph, onCPU).RunAll())
	check(t, solver.Step([]G.ValueGrad{first.w}))
	wantClose(t, "the weight after the later graph's call", floats(t, first.own), list{-10, -10, -10, -10}, 0)

	wantError(t, solver.Step([]G.ValueGrad{nil}), "no value")
	_, err := solver.GradNorm()
	wantError(t, err, "measured none")
}
