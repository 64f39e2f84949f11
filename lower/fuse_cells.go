package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// cellReach is how many steps after a GEMM its loops are looked for, which keeps the time linear.
const cellReach = 16

// recurrentWeights returns a load of the weights of a recurrence's step that is contiguous along K, so that a
// block of a Cell reads whole lines. All steps share the copy, if it takes one.
func (c *cutter) recurrentWeights(w *graph.Value, e *expr) *expr {
	m, _, _ := matrix(e.at, w.Type)
	if stride, _ := m.Rows.Stride(); stride <= 1 || !c.opts.Target.Traits().Chains || e.at.buffer.DType == graph.F64 {
		return e
	}
	if c.stepWeights.Get(w) == nil {
		order := layout.Transpose(w.Shape, []int{1, 0})
		c.stepWeights.Set(w, c.inOrder(order, w, e, c.denseInOrder(order, w, e.at.buffer.DType)).result())
	}
	return c.stepWeights.Get(w)
}

// fuseCells makes a Cell of each GEMM of a recurrence, with the loops that follow it, where the target gains by it.
func fuseCells(steps []*plan.Step, recurrent map[*plan.Step]bool, target plan.Target) []*plan.Step {
	if len(recurrent) == 0 || !target.Traits().Chains {
		return steps
	}
	touches := map[*plan.Buffer]int{}
	for _, s := range steps {
		for _, b := range touched(s.Work) {
			touches[b]++
		}
	}
	for i, s := range steps {
		if !recurrent[s] {
			continue
		}
		g, isGEMM := s.Work.(*plan.GEMM)
		if !isGEMM || target.CanFuse(&plan.Cell{GEMM: g}) != nil {
			continue
		}
		cell := &plan.Cell{GEMM: g}
		parts := append([]*plan.Step{s}, takeLoops(cell, steps[i+1:min(i+1+cellReach, len(steps))], target)...)
		inside := map[*plan.Buffer]int{}
		for _, part := range parts {
			for _, b := range touched(part.Work) {
				if inside[b]++; b.Class == plan.Arena && inside[b] == touches[b] {
					cell.Private = append(cell.Private, b)
				}
			}
		}
		steps[i] = combined(parts, cell)
		steps[i].Name = "cell"
	}
	steps = slices.DeleteFunc(steps, func(s *plan.Step) bool { return s == nil })
	markFollowers(steps)
	return steps
}

// takeLoops gives a cell those of the next steps that read its results and can run with it. It returns them, and leaves nil in their places.
func takeLoops(cell *plan.Cell, next []*plan.Step, target plan.Target) (taken []*plan.Step) {
	var passed []*plan.Step
	for i, s := range next {
		if s == nil {
			continue
		}
		switch w := s.Work.(type) {
		case *plan.Collective, *plan.Host:
			return taken
		case *plan.Loop:
			reads, _ := w.Buffers()
			_, writes := cell.Buffers()
			larger := plan.Cell{GEMM: cell.GEMM, Loops: append(slices.Clip(cell.Loops), w)}
			if meet(reads, writes) && !slices.ContainsFunc(passed, func(p *plan.Step) bool { return mustKeepOrder(p.Work, w) }) && target.CanFuse(&larger) == nil {
				*cell, taken, next[i] = larger, append(taken, s), nil
				continue
			}
		}
		passed = append(passed, s)
	}
	return taken
}

// markFollowers sets each Cell's Follows.
func markFollowers(steps []*plan.Step) {
	// after holds, for a buffer, the weights of the latest Cell that its last writer is or depends on.
	after, version := map[*plan.Buffer]weightsRead{}, map[*plan.Buffer]int{}
	for i, s := range steps {
		reads, writes := s.Work.Buffers()
		var latest weightsRead
		for _, b := range reads {
			if after[b].step > latest.step {
				latest = after[b]
			}
		}
		if cell, isCell := s.Work.(*plan.Cell); isCell {
			w := cell.GEMM.B.Buffer
			cell.Follows = slices.ContainsFunc(reads, func(b *plan.Buffer) bool { return after[b].buffer == w && after[b].step > version[w] })
			latest = weightsRead{w, i + 1}
		}
		for _, b := range writes {
			after[b], version[b] = latest, i+1
		}
	}
}

// weightsRead is a buffer of weights, and the number, from 1, of a step that reads it.
type weightsRead struct {
	buffer *plan.Buffer
	step   int
}
