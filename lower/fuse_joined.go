package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// join lets GEMMs of one left operand share a step, where the target gains by it.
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
			return h.nodes[0].sharesLeft(p) && !g.dependsOn(h) && !h.dependsOn(g) && target.CanFuse(h.joinedWith(g)) == nil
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

func (g *fusionGroup) dependsOn(other *fusionGroup) bool {
	return slices.Contains(g.since(other.rank), other)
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

// members lists the groups that run in g's step.
func (g *fusionGroup) members() []*fusionGroup { return append([]*fusionGroup{g}, g.joined...) }

func (g *fusionGroup) joinedWith(more ...*fusionGroup) *plan.Joined {
	return &plan.Joined{GEMMs: lists.Map(append(g.members(), more...), (*fusionGroup).gemm)}
}
