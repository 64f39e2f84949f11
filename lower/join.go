package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// join lets products of one left operand share a step, where the target gains by it.
func (s *fuser) join(groups []*fusionGroup, target plan.Target) {
	hosts := map[*plan.Buffer][]*fusionGroup{}
	for i, g := range groups {
		g.rank = i
	}
	for _, g := range groups {
		p := g.nodes[0]
		if p.gemm == nil || g.second() != nil {
			continue
		}
		a := p.reads[0].at
		candidates := recent(hosts[a.buffer])
		i := slices.IndexFunc(candidates, func(h *fusionGroup) bool {
			return h.nodes[0].sharesLeft(p) && !slices.Contains(g.since(h.rank), h) && !slices.Contains(h.since(g.rank), g) && target.CanFuse(h.joinedWith(g)) == nil
		})
		if i < 0 {
			hosts[a.buffer] = append(hosts[a.buffer], g)
			continue
		}
		h := candidates[i]
		rank := min(g.rank, h.rank)
		for _, moved := range append(g.since(rank), h.since(rank)...) {
			moved.rank = rank
		}
		h.joined, h.needs = append(h.joined, g), append(h.needs, g.needs...)
		g.guest, g.needs = true, []*fusionGroup{h}
	}
}

// since lists g and all that it needs, down to the given rank.
func (g *fusionGroup) since(rank int) []*fusionGroup {
	g.epoch++
	found := []*fusionGroup{g}
	for i := 0; i < len(found); i++ {
		for _, n := range found[i].needs {
			if n.rank >= rank && n.visited != g.epoch {
				n.visited, found = g.epoch, append(found, n)
			}
		}
	}
	return found
}

func (g *fusionGroup) joinedWith(more ...*fusionGroup) *plan.Joined {
	j := &plan.Joined{}
	for _, member := range slices.Concat([]*fusionGroup{g}, g.joined, more) {
		j.GEMMs = append(j.GEMMs, member.gemm())
	}
	return j
}

// cutsToMoveUp finds the slices that cut a product's columns into parts, of which
// some then go through elementwise ops, as Q and K do for a rotary embedding.
// As products of their own the parts can each have an epilogue, and join makes
// them one step again.
func cutsToMoveUp(g *graph.Graph, opts plan.Options) map[*graph.Node]bool {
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
			computes[v] = computes[v] || n.Op.Class() == graph.Elementwise || n.Op.Class() == graph.View && computes[n.Out[0]]
		}
	}
	cuts := map[*graph.Node]bool{}
	for _, n := range g.Nodes {
		v, product := n.Out[0], n
		if i := slices.IndexFunc(n.In, isProduct); n.Op == graph.Add && i >= 0 && len(users[n.In[i]]) == 1 {
			product = n.In[i].Node
		}
		width := 0
		for _, cut := range users[v] {
			if cut.Op != graph.Slice || v.Rank() != 2 || cut.Type.Dim(0) != v.Dim(0) || cut.Step[0] != 1 || cut.Step[1] != 1 {
				width = -1
				break
			}
			width += cut.Type.Dim(1)
		}
		if product.Op == graph.MatMul && v.DType == graph.F32 && computes[v] && width == v.Dim(-1) {
			for _, cut := range users[v] {
				cuts[cut] = true
			}
		}
	}
	return cuts
}

func isProduct(v *graph.Value) bool { return v.Node.Op == graph.MatMul }

// columns computes only some columns of a product, or of its sum with a bias.
func columns(b *graph.Builder, v *graph.Value, start, n int) *graph.Value {
	in := v.Node.In
	if isProduct(v) {
		return b.Op(graph.MatMul, in[0], b.Slice(in[1], 1, start, 1, n))
	}
	i := slices.IndexFunc(in, isProduct)
	return b.Op(graph.Add, columns(b, in[i], start, n), b.Slice(in[1-i], 1, start, 1, n))
}
