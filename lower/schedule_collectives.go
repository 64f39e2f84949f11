package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// urgentFirst reorders the collectives between each two GEMMs or attentions.
// They run one at a time, so a gradient's sum, which nothing waits for, goes
// after those that the next GEMM needs, such as the maximum for an FP8 scale.
func urgentFirst(steps []*plan.Step) []*plan.Step {
	var ordered []*plan.Step
	for len(steps) > 0 {
		n := 1 + slices.IndexFunc(steps[:len(steps)-1], isHeavy)
		if n == 0 {
			n = len(steps)
		}
		var patient []*plan.Step
		for i, s := range steps[:n] {
			c, communicates := s.Work.(*plan.Collective)
			if communicates && canWait(c, steps[i+1:n]) {
				patient = append(patient, s)
			} else {
				ordered = append(ordered, s)
			}
			if patient != nil && !needsCollective(steps[i+1:n]) {
				ordered, patient = append(ordered, patient...), nil
			}
		}
		steps = steps[n:]
	}
	return ordered
}

func isHeavy(s *plan.Step) bool {
	switch s.Work.(type) {
	case *plan.Loop, *plan.Collective:
		return false
	}
	return true
}

// needsCollective reports whether the steps hold a collective that cannot wait for their end.
func needsCollective(steps []*plan.Step) bool {
	for i, s := range steps {
		if c, ok := s.Work.(*plan.Collective); ok && !canWait(c, steps[i+1:]) {
			return true
		}
	}
	return false
}

// canWait reports whether c is a sum that could run after the later steps. Only
// sums count, since all ranks use those alike, and must arrive at one order.
func canWait(c *plan.Collective, later []*plan.Step) bool {
	return isSum(c.Op) && !c.Comm.Max && !slices.ContainsFunc(later, func(s *plan.Step) bool {
		reads, writes := s.Work.Buffers()
		return slices.Contains(reads, c.Out) || slices.Contains(writes, c.In) || slices.Contains(writes, c.Out)
	})
}

func isSum(op graph.Op) bool { return op == graph.AllReduce || op == graph.ReduceScatter }
