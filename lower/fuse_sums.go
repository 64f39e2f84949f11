package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// sumOperands hands each loop that only sums a stored matrix's columns to a GEMM that multiplies
// along the same rows, where the target gains by it. That gives a bias's gradient to its weight's.
func (s *fuser) sumOperands(groups []*fusionGroup, target plan.Target) {
	hosts := map[*plan.Buffer][]*fusionGroup{}
	for _, g := range groups {
		if m := g.nodes[0].gemm; m != nil && g.nodes[0].conv == nil && m.Batch == 1 && g.second() == nil {
			hosts[m.A.Buffer], hosts[m.B.Buffer] = append(hosts[m.A.Buffer], g), append(hosts[m.B.Buffer], g)
		}
	}
	for _, g := range groups {
		if !g.onlySumsColumns() {
			continue
		}
		for _, h := range recent(hosts[g.nodes[0].value.at.buffer]) {
			if h.takeSum(g, target) {
				break
			}
		}
	}
}

func (g *fusionGroup) onlySumsColumns() bool {
	p := g.nodes[0]
	return len(g.nodes) == 1 && p.store == plan.ColumnSum && p.value.kind == plan.Load && len(p.after) == 0 && p.at.Modes.Len() == p.cols &&
		slices.Equal(p.at.Modes, dense(nil, p.cols).Modes)
}

// takeSum makes the group of a GEMM do the work of another, which only sums columns, if it can.
func (g *fusionGroup) takeSum(other *fusionGroup, target plan.Target) bool {
	head, p := g.nodes[0], other.nodes[0]
	summed, _ := p.value.at.view(p.cols)
	is := func(v plan.View) bool {
		return v.Buffer == summed.Buffer && v.Offset == summed.Offset && slices.Equal(v.Rows, summed.Rows) && slices.Equal(v.Cols, summed.Cols)
	}
	ofA := is(head.gemm.A.Transpose())
	if g.sum != nil || !ofA && !is(head.gemm.B.View) || head.compute != p.compute || head.prepares != p.prepares ||
		g.leadsTo([]*fusionGroup{g}, other) {
		return false
	}
	g.sum = &operandSum{p, plan.OperandSum{OfA: ofA, Buffer: p.at.buffer, Offset: p.at.Offset}}
	if target.CanFuse(g.gemm()) != nil {
		g.sum = nil
		return false
	}
	p.group = g
	for _, d := range other.dependents {
		d.needs = slices.DeleteFunc(d.needs, func(n *fusionGroup) bool { return n == other })
		d.need(g)
	}
	return true
}

// operandSum is a fusion node that a GEMM runs, though it is no part of the epilogue.
type operandSum struct {
	node *fusionNode
	plan.OperandSum
}
