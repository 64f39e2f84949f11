package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Limits on one group, which keep its kernel within a thread's registers.
const (
	maxGroupSize  = 400
	maxGroupNodes = 16
)

// merger is a proposal that the fusion node p join the group g.
type merger struct {
	g     *fusionGroup
	p     *fusionNode
	needs []*fusionGroup // of p
}

// condition is one thing that must hold for a merger, with what the plan says where it does not.
type condition struct {
	name   string
	holds  func(merger) bool
	reason string
}

// refusal is the first condition by which a group turned a fusion node down.
type refusal struct {
	by *fusionGroup
	*condition
}

// conditions are tried in order, and each may assume those before it. The target's
// come late, so that they are blamed only for what could otherwise have been fused.
var conditions = []condition{
	{"fusible kernel", merger.fusibleKernel, "that kernel takes on no other work"},
	{"padding", merger.noPadding, "that loop fills a padded tensor, before its inside is written"},
	{"compute type", merger.sameComputeType, "they compute in different types"},
	{"run-invariant", merger.sameInvariance, "only one of them runs in every run"},
	{"registers", merger.fitsRegisters, "the kernel would be too large for a thread's registers"},
	{"one writer", merger.oneWriter, "the operand is assembled from parts"},
	{"conversion", merger.noConversion, "the operand is converted as it is stored"},
	{"global reduction", merger.noGlobalReduction, "the operand is complete only when every row has been read"},
	{"GEMM operand", merger.noGEMMOperand, "a GEMM reads its operands from memory"},
	{"epilogue", merger.fitsEpilogue, "a GEMM's epilogue has one point for each accumulator, and reduces only for a norm where that is faster"},
	{"statistics", merger.statisticsAccepted, "only a convolution's epilogue reduces columns, where the target accepts that; else a batch norm is faster in a loop"},
	{"two GEMMs", merger.atMostTwoGEMMs, "that kernel has two GEMMs already"},
	{"grid", merger.sameGrid, "their grids differ"},
	{"rows", merger.splitsIntoRows, "a layout does not split into the grid's rows"},
	{"transposed codes", merger.transposesPointwise, "only a pointwise loop stores transposed codes well"},
	{"same point", merger.samePoint, "the operand is read at other points of the grid than where it is computed"},
	{"update in place", merger.safeUpdate, "that kernel reads elements of the input which this one would have overwritten"},
	{"target's dual GEMM", merger.dualAccepted, "the target declined the two GEMMs as one kernel"},
	{"target's epilogue", merger.epilogueAccepted, "the target declined the GEMM with its epilogue"},
	{"acyclic", merger.acyclic, "another step may have to run between them"},
}

// failed returns the first condition that does not hold, or nil.
func (m merger) failed() *condition {
	for i := range conditions {
		if c := &conditions[i]; !c.holds(m) {
			return c
		}
	}
	return nil
}

func (m merger) first() *fusionNode { return m.g.nodes[0] }

// cols is that of the grid after the merger.
func (m merger) cols() int { return max(m.g.cols, m.p.cols) }

// perRow reports whether p has one point for each row of the group's grid.
func (m merger) perRow() bool { return m.g.cols > 0 && m.p.cols == 0 && m.p.len*m.g.cols == m.g.len }

// eachOperand reports whether ok holds for each load e, by p, of what a node w of the
// group writes. After the merger those values must come from registers.
func (m merger) eachOperand(ok func(e *expr, w *fusionNode) bool) bool {
	for _, e := range m.p.reads {
		for _, w := range e.from.writers {
			if w.group == m.g && !ok(e, w) {
				return false
			}
		}
	}
	return true
}

func (m merger) fusibleKernel() bool   { return m.first().work == nil }
func (m merger) noPadding() bool       { return !m.first().lazy }
func (m merger) sameComputeType() bool { return m.first().compute == m.p.compute }
func (m merger) sameInvariance() bool  { return m.first().prepares == m.p.prepares }

func (m merger) fitsRegisters() bool {
	return len(m.g.nodes) < maxGroupNodes && m.g.size+len(m.p.value.nodes()) <= maxGroupSize
}

func (m merger) oneWriter() bool {
	return m.eachOperand(func(e *expr, _ *fusionNode) bool { return len(e.from.writers) == 1 })
}

func (m merger) noConversion() bool {
	return m.eachOperand(func(_ *expr, w *fusionNode) bool { return !w.converts })
}

func (m merger) noGlobalReduction() bool {
	return m.eachOperand(func(_ *expr, w *fusionNode) bool { return !w.store.ReducesColumns() && w.store != plan.AbsMax })
}

func (m merger) noGEMMOperand() bool {
	return m.eachOperand(func(*expr, *fusionNode) bool { return m.p.gemm == nil })
}

func (m merger) fitsEpilogue() bool {
	if m.first().gemm != nil && !m.eachOperand(func(_ *expr, w *fusionNode) bool { return !w.findsRowMax() }) {
		return false // that is complete only when the GEMM has ended
	}
	if m.g.reducing[m.first()] && (m.perRow() || m.p.len == m.g.len && m.p.store == plan.PerRow) {
		return true
	}
	return m.first().gemm == nil || m.p.len == m.g.len && (m.p.store == plan.Each || m.p.store == plan.AbsMax || m.first().conv != nil && m.p.store.ReducesColumns())
}

// statisticsAccepted leaves an epilogue only the moments of a stored value, since it finds them no more accurately than that is rounded.
func (m merger) statisticsAccepted() bool {
	if m.first().gemm != nil && m.p.store == plan.ColumnMoments && m.p.value.kind != plan.Load {
		return false
	}
	return m.first().gemm == nil || !m.p.byChannels() || m.first().conv != nil && !m.g.unsummed[m.first()]
}

func (m merger) atMostTwoGEMMs() bool { return m.p.gemm == nil || m.g.second() == nil }

func (m merger) sameGrid() bool {
	return m.perRow() || m.p.len == m.g.len && (m.g.cols == 0 || m.p.cols == 0 || m.g.cols == m.p.cols)
}

func (m merger) splitsIntoRows() bool {
	cannot := func(p *fusionNode) bool { return !p.splits(m.cols()) }
	if m.g.cols == 0 && slices.ContainsFunc(m.g.nodes, cannot) {
		return false
	}
	return m.perRow() || !cannot(m.p)
}

func (m merger) transposesPointwise() bool {
	return m.cols() == 0 || !m.p.transposes && !m.g.transposesCodes()
}

// samePoint also lets a grid with rows read what is computed once a row, and the
// accumulators of its first GEMM with their columns swapped.
func (m merger) samePoint() bool {
	return m.eachOperand(func(e *expr, w *fusionNode) bool {
		switch cols := m.cols(); {
		case e.at.Modes.Len() != m.p.len:
			return false
		case e.at.equal(w.at):
			return true
		default:
			return cols > 0 && w != m.g.second() && (e.at.equal(w.at.repeated(cols)) || w.swapOf(e.at) != 0)
		}
	})
}

// safeUpdate lets p share a step with a node that it must follow only if that reads
// each element of the input which p updates at the point where p writes it.
func (m merger) safeUpdate() bool {
	elsewhere := func(e *expr) bool { return e.at.buffer == m.p.at.buffer && !e.at.equal(m.p.at) }
	return !slices.ContainsFunc(m.p.after, func(w *fusionNode) bool {
		return w.group == m.g && (w.cols != 0 || w.len != m.p.len || slices.ContainsFunc(w.reads, elsewhere))
	})
}

func (m merger) dualAccepted() bool     { return m.p.gemm == nil || m.g.ambition[m.first()] == withSecond }
func (m merger) epilogueAccepted() bool { return m.g.ambition[m.first()] != plain }
func (m merger) acyclic() bool          { return !m.g.leadsTo(m.needs, m.g) }

// splits reports whether p can run on a grid with rows of cols points; 0 leaves that free.
func (p *fusionNode) splits(cols int) bool {
	if cols == 0 || p.cols == cols {
		return true
	}
	_, ok := p.at.view(cols)
	return ok && p.value.splits(cols)
}

// maxSearch keeps the work for each fusion node constant. A group with more dependents
// than this lies far back, and seldom has a use for another fusion node.
const maxSearch = 512

// leadsTo reports whether any of from, other than g itself, may need g. Merging
// a fusion node that needs those into g would then form a cycle.
func (s *fuser) leadsTo(from []*fusionGroup, g *fusionGroup) bool {
	s.epoch++
	budget := maxSearch
	var exhausts func(at *fusionGroup) bool
	exhausts = func(at *fusionGroup) bool {
		if budget--; budget < 0 || at.visited == s.epoch {
			return budget < 0
		}
		at.visited = s.epoch
		return slices.ContainsFunc(at.dependents, exhausts)
	}
	others := slices.DeleteFunc(slices.Clone(from), func(at *fusionGroup) bool { return at == g })
	return len(others) > 0 && (exhausts(g) || slices.ContainsFunc(others, func(at *fusionGroup) bool { return at.visited == s.epoch }))
}

// unfused says, once for each, why g is not part of the groups that refused its first node.
func (g *fusionGroup) unfused() []string {
	var lines []string
	for _, r := range g.refusals {
		lines = append(lines, r.by.name()+" ("+r.name+"): "+r.reason)
	}
	return lists.Unique(lines)
}
