package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// proposeNorms lets a GEMM take row reductions into its epilogue, if a loop that sums no columns
// starts with one of its result, or if it finds its rows' maxima. It reports whether there is such a GEMM.
// The target may still decline.
func (s *fuser) proposeNorms(groups []*fusionGroup) bool {
	for _, g := range groups {
		first := g.nodes[0]
		if first.store != plan.PerRow || first.value.kind != plan.RowSum || slices.ContainsFunc(g.nodes, sumsColumns) {
			continue
		}
		for _, host := range g.needs {
			if head := host.nodes[0]; head.gemm != nil && head.conv == nil && host.second() == nil && host.len == g.len && host.cols == g.cols {
				s.reducing[head] = true
			}
		}
	}
	s.proposeRowMaxima(groups)
	return len(s.reducing) > 0
}

func sumsColumns(p *fusionNode) bool { return p.store.ReducesColumns() }
