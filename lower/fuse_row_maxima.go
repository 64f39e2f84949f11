package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// proposeRowMaxima lets a GEMM store the maxima of its rows, where only those keep a cast of its result from being
// pointwise, and so from also storing transposed codes. That saves a pass over the codes. The target may still decline.
func (s *fuser) proposeRowMaxima(groups []*fusionGroup) {
	feedsTransposition := func(g *fusionGroup) bool { return slices.ContainsFunc(g.dependents, (*fusionGroup).transposesCodes) }
	for _, g := range groups {
		for _, host := range g.needs {
			// On a mesh a collective lies between the two casts, so the second follows only the GEMM directly.
			if head := host.nodes[0]; head.gemm != nil && head.conv == nil && host.len == g.len && host.cols == g.cols &&
				g.onlyFindsMaximaOf(host) && (feedsTransposition(g) || feedsTransposition(host)) {
				s.reducing[head] = true
			}
		}
	}
}

func (g *fusionGroup) transposesCodes() bool {
	return slices.ContainsFunc(g.nodes, func(p *fusionNode) bool { return p.transposes })
}

// onlyFindsMaximaOf reports whether g reduces rows or columns, and only to the row maxima of what the host computes.
func (g *fusionGroup) onlyFindsMaximaOf(host *fusionGroup) bool {
	elsewhere := func(e *expr) bool { return len(e.from.writers) != 1 || e.from.writers[0].group != host }
	other := func(p *fusionNode) bool {
		return p.store != plan.Each && p.store != plan.AbsMax && (!p.findsRowMax() || slices.ContainsFunc(p.reads, elsewhere))
	}
	return slices.ContainsFunc(g.nodes, (*fusionNode).findsRowMax) && !slices.ContainsFunc(g.nodes, other)
}

func (p *fusionNode) findsRowMax() bool { return p.store == plan.PerRow && p.value.kind == plan.RowMax }
