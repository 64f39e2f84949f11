package recurrence

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// multiply is the product of x and the weights w, which stand on the given side.
func multiply(b *graph.Builder, x, w *graph.Value, side int) *graph.Value {
	if side == 0 {
		return b.Op(graph.MatMul, w, x)
	}
	return b.Op(graph.MatMul, x, w)
}

// splitInputs turns [x, h]·W into x·W₁ + h·W₂, where only h is part of the recurrence.
func splitInputs(l *loops) (*graph.Graph, error) {
	cuts := map[*series][]int{}
	for _, s := range l.series {
		if s.multiplies() && s.recurs() {
			if at := l.cutsOf(s); len(at) > 2 {
				cuts[s] = at
			}
		}
	}
	if len(cuts) == 0 {
		return l.g, nil
	}
	return graph.Rewrite(l.g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		s := l.facts.At(n).series
		if cuts[s] == nil {
			return nil
		}
		x, w := in[1-s.side], in[s.side]
		parts := partsAlong(x, s.side)
		if !slices.Equal(sizesOf(parts), sizesOf(partsAlong(n.In[1-s.side], s.side))) {
			return nil
		}
		var sum *graph.Value
		start := 0
		for i, end := range cuts[s][1:] {
			run := b.Concat(s.side, lists.Map(parts[cuts[s][i]:end], func(part *graph.Value) *graph.Value {
				return b.Reshape(part, x.Shape.With(s.side, part.Len()/x.Dim(1-s.side))...)
			})...)
			term := multiply(b, run, b.Slice(w, 1-s.side, start, 1, run.Dim(s.side)), s.side)
			if start += run.Dim(s.side); sum != nil {
				term = b.Op(graph.Add, sum, term)
			}
			sum = term
		}
		return []*graph.Value{sum}
	})
}

// cutsOf returns where the parts of s's operands start, end, and change between those that recur and those that do not.
func (l *loops) cutsOf(s *series) []int {
	operands := s.operands()
	sizes := sizesOf(partsAlong(operands[0], s.side))
	recurs := make([]bool, len(sizes))
	for _, x := range operands {
		parts := partsAlong(x, s.side)
		if !slices.Equal(sizesOf(parts), sizes) {
			return nil
		}
		for i, part := range parts {
			recurs[i] = recurs[i] || l.of(part).needs.has(s.number)
		}
	}
	return slices.DeleteFunc(lists.Iota(len(sizes)+1), func(i int) bool { return i > 0 && i < len(sizes) && recurs[i] == recurs[i-1] })
}

// partsAlong returns the values that the matrix x joins along an axis, each in a shape of its own.
func partsAlong(x *graph.Value, axis int) []*graph.Value {
	if n := unshaped(x).Node; n.Op == graph.Concat {
		outer, inner := n.Out[0].Shape[:n.Axes[0]].Len(), n.Out[0].Shape[n.Axes[0]+1:].Len()
		if outer == x.Shape[:axis].Len() && inner%x.Shape[axis+1:].Len() == 0 {
			return n.In
		}
	}
	return []*graph.Value{x}
}

func sizesOf(values []*graph.Value) []int {
	return lists.Map(values, func(v *graph.Value) int { return v.Len() })
}

// unshaped returns the value that v is a reshape of, or v.
func unshaped(v *graph.Value) *graph.Value {
	for v.Node.Op == graph.Reshape {
		v = v.Node.In[0]
	}
	return v
}

// joinGates makes one series of those that multiply the same operands, by joining their weights.
func joinGates(l *loops) (*graph.Graph, error) {
	type place struct {
		gates []*series
		start int
	}
	places := map[*series]place{}
	for _, gates := range l.gates() {
		start := 0
		for _, s := range gates {
			places[s] = place{gates, start}
			start += s.weights().Dim(s.side)
		}
	}
	if len(places) == 0 {
		return l.g, nil
	}
	r := newRewriter(l.g)
	return r.run(func(n *graph.Node) *graph.Value {
		s := l.facts.At(n).series
		p, joined := places[s]
		if !joined {
			return nil
		}
		weights := lists.Map(p.gates, func(s *series) *graph.Value { return r.image(s.weights()) })
		all := multiply(r.Builder, r.image(n.In[1-s.side]), r.Concat(s.side, weights...), s.side)
		return r.Slice(all, s.side, p.start, 1, n.Out[0].Dim(s.side))
	})
}

// gates lists the sets of two or more series that multiply the same operands.
func (l *loops) gates() (all [][]*series) {
	type kind struct {
		first   *graph.Value
		side    int
		recurs  bool
		trained uint64
	}
	products := slices.DeleteFunc(slices.Clone(l.series), func(s *series) bool { return !s.multiplies() || !l.early(s.weights()) })
	for _, alike := range lists.GroupBy(products, func(s *series) kind {
		return kind{slices.MinFunc(s.operands(), older), s.side, s.recurs(), l.facts.At(s.steps[0]).trained}
	}) {
		sorted := func(s *series) []*graph.Value { return slices.SortedFunc(slices.Values(s.operands()), older) }
		operands := sorted(alike[0])
		if alike = slices.DeleteFunc(alike, func(s *series) bool { return !slices.Equal(sorted(s), operands) }); len(alike) > 1 {
			all = append(all, alike)
		}
	}
	return all
}
