package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// shareTotals leaves partial sums where loops sum columns that no step reads, and totals them all in
// one last step. So the gradients of the norms' gains and biases take no launch for each norm.
func shareTotals(steps []*plan.Step, target plan.Target) []*plan.Step {
	summer, ok := target.(plan.PartialSummer)
	if !ok {
		return steps
	}
	touches := touchCounts(steps)
	var hosts []*plan.Step
	var partials []*plan.Loop
	totals := &plan.Horizontal{}
	for _, s := range steps {
		l, isLoop := s.Work.(*plan.Loop)
		if !isLoop || !l.Has(plan.ColumnSum) || slices.ContainsFunc(l.StoresOf(plan.ColumnSum), func(k int) bool {
			b := l.Stores[k].View.Buffer
			return b.Class != plan.Output || touches[b] > 1
		}) {
			continue
		}
		if parts := summer.PartialSums(l); parts > 1 {
			partial, total := l.SplitColumnSums(parts, func(d graph.DType, n int) *plan.Buffer { return &plan.Buffer{Name: "partial sums", DType: d, Len: n} })
			hosts, partials, totals.Loops = append(hosts, s), append(partials, partial), append(totals.Loops, total)
		}
	}
	if len(hosts) < 2 || target.CanFuse(totals) != nil {
		return steps
	}
	for i, s := range hosts {
		s.Work = partials[i]
	}
	last := combined(hosts, totals)
	last.Name, last.Unfused = "totals", nil
	return append(steps, last)
}
