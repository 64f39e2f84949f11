package rules

import (
	"reflect"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// JoinHeads runs attentions that were built in a loop, and are then concatenated, as one.
var JoinHeads = []*match.Rule{{Name: "join_heads", Match: match.OneOf(graph.Concat), Rewrite: joinHeads}}

func joinHeads(m *match.Match) *graph.Value {
	parts, b := m.Root.Node.In, m.B
	var first *graph.Node
	var chains []view.Chain
	var q, k, v []*graph.Value
	for _, part := range parts {
		out, views := view.Peel(part, view.Permutations)
		n := out.Node
		if first == nil {
			first = n
		}
		if n.Op != graph.Attention || out.Index != 0 || m.Uses(n.Out[1]) > 0 || !joinable(first, n) {
			return nil
		}
		m.Absorb(n)
		m.Absorb(views...)
		chains, q, k, v = append(chains, views), append(q, n.In[0]), append(k, n.In[1]), append(v, n.In[2])
	}
	// Single heads become the heads of one entry, and whole entries a batch.
	axis, group := 0, 1
	if q[0].Dim(1) == 1 {
		axis, group = 1, layout.GCD(runLength(k), runLength(v))
	}
	join := func(values []*graph.Value, step int) *graph.Value {
		return b.Concat(axis, lists.Tabulate(len(values)/step, func(i int) *graph.Value { return values[i*step] })...)
	}
	mask := b.Broadcast(first.In[4], first.In[4].Shape.With(axis, len(parts)))
	joined := m.Merge(b.With(graph.Attention, *first.Attrs, join(q, 1), join(k, group), join(v, group), first.In[3], mask))
	results := make([]*graph.Value, len(parts))
	for i, views := range chains {
		results[i] = views.Apply(b, b.Slice(joined, axis, i, 1, 1))
	}
	return b.Concat(m.Root.Node.Axes[0], results...)
}

// joinable reports whether two attentions, of one batch entry each, differ only
// in q, k and v. Each dropout has its own random numbers, so those stay apart.
func joinable(x, y *graph.Node) bool {
	alike := func(v, w *graph.Value) bool { return v.Equal(w.Type) }
	return x.In[0].Dim(0) == 1 && !x.Drop.Random() && x.Extra == 0 && reflect.DeepEqual(x.Attrs, y.Attrs) &&
		slices.EqualFunc(x.In, y.In, alike) && slices.Equal(x.In[3:], y.In[3:])
}

// runLength is the greatest n such that values holds each of its entries n times in a row.
func runLength(values []*graph.Value) int {
	n := len(values)
	for i := 1; i < len(values); i++ {
		if values[i] != values[i-1] {
			n = layout.GCD(n, i)
		}
	}
	return n
}
