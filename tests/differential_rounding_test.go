package tests

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
)

// roundoff is the largest relative error of one rounding.
var roundoff = map[fusegraph.Precision]float64{fusegraph.BF16: 0x1p-8, fusegraph.FP16: 0x1p-11}

// An element may be off by errorMargin times the most that it moves in so many perturbed runs.
const errorMargin, perturbedRuns = 2, 200

// noise stands for rounding.
type noise struct {
	*rand.Rand
	roundoff float64
}

// factors returns one for each element of a tensor. Equal elements round alike, and
// their errors do not average out: so some of the noise is common to all.
func (n *noise) factors(count int) list {
	common := 2*n.Float64() - 1
	return generate(count, func(int) float64 { return 1 + n.roundoff*(common+4*n.Float64()-2) })
}

// verifyRounded allows each element the error that rounding weights and activations can cause there,
// which it measures on the reference. A few runs suffice, unless a rounding has crossed a kink.
func (p spelling) verifyRounded(t tester, precision fusegraph.Precision, device fusegraph.Option, want []list) {
	t.Helper()
	hostile := p
	hostile.hostile = true
	s, _, got := hostile.run(t, tensor.Float32, device, fusegraph.WithPrecision(precision))
	each := len(s.read) + len(s.states) + 1 // the results of a run that has gradients
	if p.accumulate && s.weights != nil && s.states == nil && (p.eval || !s.drops) {
		// Each run after the first adds the same, whatever its error, and the sum must add none of its own.
		first, third, fourth := got[each-1], got[2*each-1], got[3*each-1]
		expected := generate(len(first), func(i int) float64 { return third[i] + (third[i]-first[i])/2 })
		wantClose(t, fmt.Sprint("the sum of four gradients in ", precision), fourth, expected, 1e-6)
	}
	type element struct {
		result, index int
		excess, moved float64 // the error beyond what all are allowed, and the most that noise has moved it
	}
	var unexplained []element
	for i := range want {
		tolerance := float32Tolerance
		if s.weights != nil && i%each == each-1 {
			// Where a softmax's gradient is 0, a fused one leaves a rounding error, which the written-out maximum would cancel.
			tolerance = roundoff[precision]
		}
		allowed := tolerance * max(slices.Max(want[i]), -slices.Min(want[i]))
		for j := range want[i] {
			unexplained = append(unexplained, element{i, j, math.Abs(got[i][j]-want[i][j]) - allowed, 0})
		}
	}
	rounding := &noise{rand.New(rand.NewPCG(1, 4)), roundoff[precision]}
	for run := 0; ; run++ {
		if unexplained = slices.DeleteFunc(unexplained, func(e element) bool { return e.excess <= errorMargin*e.moved }); len(unexplained) == 0 {
			return
		}
		if e := unexplained[0]; run == perturbedRuns || math.IsNaN(e.excess) {
			t.Fatalf("%v result %d: element %d is %v, want %v, which rounding moves by %v; %d elements are too far off",
				precision, e.result, e.index, got[e.result][e.index], want[e.result][e.index], e.moved, len(unexplained))
		}
		results := p.interpret(t, rounding)
		for i, e := range unexplained {
			if d := math.Abs(results[e.result][e.index] - want[e.result][e.index]); d > e.moved {
				unexplained[i].moved = d
			}
		}
	}
}

// perturbed multiplies each weight, activation and gradient of g by factors near 1. It spares
// the exact nodes, and all that comes from those and from constants alone, up to a sine or cosine.
func perturbed(t tester, g *graph.Graph, exact G.Nodes, rounding *noise) *graph.Graph {
	g, err := graph.Differentiate(g)
	check(t, err)
	g, err = graph.Expand(g, func(*graph.Node) bool { return false })
	check(t, err)
	named := func(n *graph.Node) bool {
		return slices.ContainsFunc(exact, func(e *G.Node) bool { return slices.Contains(n.Names, frontend.Name(e)) })
	}
	inexact := map[*graph.Value]bool{}
	g, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		round := func(v *graph.Value) *graph.Value {
			return b.Op(graph.Mul, v, b.Const(graph.NewTensor(v.Type, rounding.factors(v.Len()))))
		}
		inputs := b.InputsLike(g)
		for i, v := range g.Inputs {
			if inexact[v] = v.DType.IsFloat() && !named(v.Node); inexact[v] {
				inputs[i] = round(inputs[i])
			}
		}
		return b.Inline(g, inputs, func(n *graph.Node, in []*graph.Value) []*graph.Value {
			v := n.Out[0]
			inexact[v] = !named(n) && (n.Op == graph.Sin || n.Op == graph.Cos || slices.ContainsFunc(n.In, func(v *graph.Value) bool { return inexact[v] }))
			if !inexact[v] || n.Op.Class() == graph.View || slices.Contains(selections, n.Op) {
				return nil
			}
			return []*graph.Value{round(b.Copy(n, in).Out[0])}
		})
	})
	check(t, err)
	return g
}

// selections, like views, make no number that could need rounding.
var selections = []graph.Op{
	graph.Concat, graph.Pad, graph.Gather, graph.Overwrite, graph.Select, graph.Max, graph.Min, graph.ReduceMax,
	graph.Lt, graph.Le, graph.Gt, graph.Ge, graph.Eq, graph.Ne,
}
