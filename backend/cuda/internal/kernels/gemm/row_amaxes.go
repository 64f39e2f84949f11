package gemm

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// poseRowAmaxes turns the stores of each row's largest finite magnitude into AbsMax stores, which come last, and
// gives their views: see csrc/sm90/gemm_row_amaxes.cuh. It gives none unless they are all that p's epilogue reduces.
func poseRowAmaxes(p *plan.GEMM) (posed *plan.GEMM, views []plan.View) {
	l := &p.Epilogue
	if !l.Has(plan.PerRow) || p.A.Buffer.DType.Size() > 2 {
		return p, nil
	}
	var others, amaxes []plan.Store
	for _, s := range l.Stores {
		if s.Kind != plan.PerRow {
			others = append(others, s)
			continue
		}
		magnitude, ok := finiteRowMax(l, s.Value)
		if stride, strided := s.View.Rows.Stride(); !ok || !strided || stride != 1 || s.View.Buffer.DType != graph.F32 {
			return p, nil
		}
		views = append(views, s.View)
		amaxes = append(amaxes, plan.Store{Kind: plan.AbsMax, Value: magnitude, View: plan.View{Buffer: s.View.Buffer, Offset: s.View.Offset}})
	}
	rest := *p
	rest.Epilogue = *l.Prune(slices.Concat(others, amaxes))
	if rows, _ := rest.Epilogue.Reduces(); rows {
		return p, nil
	}
	return &rest, views
}

// finiteRowMax finds the FiniteAbs of which instruction i is the row max.
func finiteRowMax(l *plan.Loop, i int) (magnitude int, ok bool) {
	if l.Instrs[i].Kind != plan.RowMax {
		return 0, false
	}
	if magnitude = l.Instrs[i].Args[0]; l.Instrs[magnitude].Op == graph.Abs {
		magnitude = l.Instrs[magnitude].Args[0]
	}
	return magnitude, l.Instrs[magnitude].Op == graph.FiniteAbs
}

// zeroRowAmaxes adds the launch that must come before the GEMM's, if it finds any.
func (e *epilogue) zeroRowAmaxes(s *codegen.Sequence) {
	if e.rowAmaxes == nil {
		return
	}
	zeros := &plan.Loop{Rows: 1, Cols: e.loop.Rows, Compute: graph.F32}
	zero := zeros.Add(plan.Instr{Kind: plan.Const})
	for _, v := range e.rowAmaxes {
		all := plan.Dense(v.Buffer, 1, zeros.Cols)
		all.Offset = v.Offset
		zeros.Stores = append(zeros.Stores, plan.Store{Value: zero, View: all})
	}
	loop.Append(s, zeros, "gemm_zero_amaxes")
}
