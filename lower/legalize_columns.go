package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// columnSlices finds the slices that cut a matmul's columns into parts, of which
// some then go through elementwise ops, as Q and K do for a rotary embedding, or into a cache.
// As matmuls of their own the parts can each have an epilogue, and join makes
// them one step again. A step of a recurrence stays whole, to become a Cell.
func columnSlices(g *graph.Graph, opts plan.Options) map[*graph.Node]bool {
	if opts.Storage == 0 || !opts.Target.Traits().Joins {
		return nil
	}
	users, computes := map[*graph.Value][]*graph.Node{}, map[*graph.Value]bool{}
	for _, v := range g.Outputs {
		users[v] = append(users[v], v.Node)
	}
	for _, n := range slices.Backward(g.Nodes) {
		for _, v := range n.In {
			users[v] = append(users[v], n)
			computes[v] = computes[v] || n.Op.Class() == graph.Elementwise || n.Op == graph.Overwrite || n.Op.Class() == graph.View && computes[n.Out[0]]
		}
	}
	cuts := map[*graph.Node]bool{}
	for _, n := range g.Nodes {
		v, matmul := n.Out[0], n
		if i := slices.IndexFunc(n.In, isMatMul); n.Op == graph.Add && i >= 0 && len(users[n.In[i]]) == 1 {
			matmul = n.In[i].Node
		}
		width := 0
		for _, cut := range users[v] {
			if cut.Op != graph.Slice || v.Rank() != 2 || cut.Type.Dim(0) != v.Dim(0) || cut.Step[0] != 1 || cut.Step[1] != 1 {
				width = -1
				break
			}
			width += cut.Type.Dim(1)
		}
		if matmul.Op == graph.MatMul && matmul.Origin != graph.Recurrence && v.DType == graph.F32 && computes[v] && width == v.Dim(-1) {
			for _, cut := range users[v] {
				cuts[cut] = true
			}
		}
	}
	return cuts
}

func isMatMul(v *graph.Value) bool { return v.Node.Op == graph.MatMul }

// columns computes only some columns of a matmul, or of its sum with a bias.
func columns(b *graph.Builder, v *graph.Value, start, n int) *graph.Value {
	in := v.Node.In
	if isMatMul(v) {
		return b.Op(graph.MatMul, in[0], b.Slice(in[1], 1, start, 1, n))
	}
	i := slices.IndexFunc(in, isMatMul)
	return b.Op(graph.Add, columns(b, in[i], start, n), b.Slice(in[1-i], 1, start, 1, n))
}
