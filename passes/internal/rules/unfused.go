package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// UnfusedMasks treats the masks of an attention that did not fuse as the fusion would have.
// Otherwise a row of -1e9 would swallow its scores in one and not in the other.
var UnfusedMasks = []*match.Rule{simplify("level_masks", match.Op(graph.Softmax, anyX), unfusedMasks)}

// GivenMasks does so for a ready-made node. It comes after Attention, and so applies only if that is off.
var GivenMasks = []*match.Rule{simplify("level_masks", match.OneOf(graph.Attention), func(m *match.Match) *graph.Value {
	n := m.Root.Node
	if x, uniform := n.In[4].Uniform(); uniform && x == 0 || m.Uses(n.Out[1]) > 0 {
		return nil
	}
	in := slices.Clone(n.In)
	in[4] = givenMask(m, n).build(m.B, in[4].Type)
	return m.Settle(m.B.Node(graph.Attention, *n.Attrs, in...))
})}

func unfusedMasks(m *match.Match) *graph.Value {
	b, x := m.B, m.Value("x")
	// The axis of the softmax is swapped with the last, as it is for the keys of attention.
	axis, last := m.Root.Node.Axes[0], x.Rank()-1
	swap := lists.Iota(x.Rank())
	swap[axis], swap[last] = last, axis
	transposed := b.Transpose(x, swap...)
	rows := transposed
	if x.Rank() == 1 {
		rows = b.Reshape(x, 1, x.Len())
	}
	paths := path{end: rows}.toMatMuls()
	if len(paths) == 0 || paths[0].obstacle != nil || isLinearLayer(paths[0]) && !m.Feeds(m.Root, graph.MatMul) {
		return nil
	}
	p := paths[0]
	a, hops := newReader(m, p, rows.Type).affine()
	if len(a.masks) == 0 {
		return nil
	}
	scores, function := p.views.Apply(b, p.end), graph.Extras{}
	if len(hops) > 0 {
		scores = hops[0].views.Apply(b, hops[0].Out[0])
		whole, ok := arithmeticOf(m, p, rows.Type)
		if function.Score = whole.function; !ok {
			function.Score = scores // nothing is known of its reach
		}
	}
	scores = scaled(b, scores, a.scales)
	window, mask := recoverWindow(m, a.masks, function, rows.Dim(-2), rows.Dim(-1))
	if len(mask.terms) > 0 {
		scores = b.Op(graph.Add, scores, mask.build(b, rows.Type))
	}
	if window != nil {
		scores = b.Op(graph.Add, scores, windowMask(b, rows.Type, window))
	}
	return m.Settle(b.Node(graph.Softmax, *m.Root.Node.Attrs, b.Transpose(b.Reshape(scores, transposed.Shape...), swap...)))
}

// isLinearLayer reports whether p is just a matmul with stored weights, plus one stored row, as a classifier's logits are.
func isLinearLayer(p path) bool {
	if len(p.hops) != 1 || p.hops[0].Op != graph.Add {
		return false
	}
	bias, _ := view.Peel(p.hops[0].other(), view.Repetitions)
	weights, _ := view.Peel(p.end.Node.In[1], view.All)
	return p.end.Rank() == 2 && len(weights.Node.In) == 0 && bias.Node.Op == graph.Input && bias.Len() < p.end.Len()
}
