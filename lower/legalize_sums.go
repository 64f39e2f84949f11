package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// sumInPlace regroups the sums that hold a Scatter or an Accumulate, so that each grows in one buffer.
// A Scatter goes last, and touches only its rows. An input, such as the gradient of earlier runs, goes first.
func sumInPlace(g *graph.Graph) (*graph.Graph, error) {
	if !has(g, graph.Scatter, graph.Accumulate) {
		return g, nil
	}
	var uses serial.Map[*graph.Value, int]
	for _, v := range g.Outputs {
		*uses.At(v)++
	}
	for _, n := range g.Nodes {
		for _, v := range n.In {
			*uses.At(v)++
		}
	}
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		if n.Op != graph.Add {
			return nil
		}
		// A term with other users stays as it is, and so do its own terms.
		terms := []runningSum{{start: in[0]}, {start: in[1]}}
		for i, v := range n.In {
			if op := v.Node.Op; uses.Get(v) == 1 && (op == graph.Add || op == graph.Scatter || op == graph.Accumulate) {
				terms[i] = unwind(in[i])
			}
		}
		if sum := terms[0].plus(b, terms[1]); sum != nil {
			return []*graph.Value{sum}
		}
		return nil
	})
}

// maxTerms keeps the work for each node constant.
const maxTerms = 2 * maxBlocks

// runningSum is a start, which is nil for zero, and the nodes that add to it: Accumulates, and then Scatters.
type runningSum struct {
	start           *graph.Value
	dense, scatters []*graph.Node
}

func unwind(v *graph.Value) runningSum {
	s := runningSum{start: v}
	for range maxTerms {
		switch n := s.start.Node; {
		case n.Op == graph.Scatter && s.dense == nil:
			return runningSum{scatters: slices.Insert(s.scatters, 0, n)}
		case n.Op == graph.ScatterAdd && s.dense == nil:
			s.start, s.scatters = n.In[0], slices.Insert(s.scatters, 0, n)
		case n.Op == graph.Accumulate:
			s.start, s.dense = n.In[0], slices.Insert(s.dense, 0, n)
		default:
			return s
		}
	}
	return s
}

func (s runningSum) isInput() bool {
	return s.start != nil && s.start.Node.Op == graph.Input && s.dense == nil
}

// plus returns the sum of s and t, or nil if a plain Add is as good.
func (s runningSum) plus(b *graph.Builder, t runningSum) *graph.Value {
	if t.isInput() || s.start == nil {
		s, t = t, s
	}
	scatters := slices.Concat(s.scatters, t.scatters)
	if scatters == nil && (!s.isInput() || t.dense == nil) {
		return nil
	}
	onto := func(sum *graph.Value, dense []*graph.Node) *graph.Value {
		for _, n := range dense {
			sum = b.Op(graph.Accumulate, sum, n.In[1])
		}
		return sum
	}
	sum := onto(s.start, s.dense)
	switch {
	case t.start == nil:
	case s.isInput(): // anything else might come late, and keep all of t's terms waiting
		sum = onto(b.Op(graph.Accumulate, sum, t.start), t.dense)
	default:
		sum = b.Op(graph.Add, sum, onto(t.start, t.dense))
	}
	defer func(names []string) { b.Names = names }(b.Names)
	for _, n := range scatters {
		rows := n.In[len(n.In)-2:]
		if b.Names = n.Names; sum == nil {
			sum = b.With(graph.Scatter, graph.Attrs{Type: n.Out[0].Type, Axes: n.Axes}, rows...)
		} else {
			sum = b.With(graph.ScatterAdd, graph.Attrs{Axes: n.Axes}, sum, rows[0], rows[1])
		}
	}
	return sum
}
