package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// cellReach is how many steps after a GEMM its loops are looked for, which keeps the time linear.
const cellReach = 16

// recurrentWeights returns a load e of the weights of the step n, or else of a copy that all steps share. That
// is contiguous along K, so that a block of a Cell reads whole lines, and is made only if the target would run such a Cell.
func (c *cutter) recurrentWeights(n *graph.Node, e *expr) *expr {
	w, d := n.In[1], e.at.buffer.DType
	m, _, _ := matrix(e.at, w.Type)
	if stride, _ := m.Rows.Stride(); stride <= 1 {
		return e
	}
	if c.stepWeights.Get(w) == nil {
		if c.stepWeights.Set(w, e); c.opts.Target.CanFuse(bareCell(n.Out[0].Dim(0), w.Dim(1), w.Dim(0), d)) == nil {
			order := layout.Transpose(w.Shape, []int{1, 0})
			c.stepWeights.Set(w, c.inOrder(order, w, e, c.denseInOrder(order, w, d)).result())
		}
	}
	if copied := c.stepWeights.Get(w); copied.at.buffer.DType == d {
		return copied
	}
	return e
}

// bareCell only multiplies, by weights that are contiguous along K.
func bareCell(m, n, k int, d graph.DType) *plan.Cell {
	dense := func(rows, cols int) plan.View {
		return plan.Dense(&plan.Buffer{DType: d, Len: rows * cols}, rows, cols)
	}
	return &plan.Cell{GEMM: &plan.GEMM{
		Batch: 1, M: m, N: n, K: k, A: plan.Matrix{View: dense(m, k)}, B: plan.Matrix{View: dense(n, k).Transpose()},
		Epilogue: *plan.Fill(m, n, graph.F32, plan.Instr{Kind: plan.Accumulator}, dense(m, n)),
	}}
}

// fuseCells makes a Cell of each GEMM of a recurrence, with the loops that follow it, where the target gains by it.
func fuseCells(steps []*plan.Step, recurrent map[*plan.Step]bool, target plan.Target) []*plan.Step {
	if len(recurrent) == 0 {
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
	return slices.DeleteFunc(steps, func(s *plan.Step) bool { return s == nil })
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
