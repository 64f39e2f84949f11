package kernels

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// rebased returns a copy of work whose random ordinals are XORed with the first
// of them, and that first one. Ordinals are constants in generated code, so this
// lets layers that differ only in them share a kernel.
func rebased(work plan.Work) (_ plan.Work, first int) {
	var r rebaser
	switch w := work.(type) {
	case *plan.Loop:
		work = new(r.loop(*w))
	case *plan.GEMM:
		work = r.gemm(w)
	case *plan.Conv:
		conv := *w
		conv.GEMM = *r.gemm(&w.GEMM)
		work = &conv
	case *plan.Joined:
		work = &plan.Joined{GEMMs: lists.Map(w.GEMMs, r.gemm)}
	case *plan.Cell:
		cell := *w
		cell.GEMM, cell.Loops = r.gemm(w.GEMM), lists.Map(w.Loops, func(l *plan.Loop) *plan.Loop { return new(r.loop(*l)) })
		work = &cell
	case *plan.Attention:
		work = new(r.attention(*w))
	case *plan.AttentionGrad:
		grad := *w
		grad.Attention = r.attention(w.Attention)
		work = &grad
	}
	return work, r.first
}

type rebaser struct {
	first int
	found bool
}

func (r *rebaser) ordinal(n int) int {
	if !r.found {
		r.first, r.found = n, true
	}
	return n ^ r.first
}

func (r *rebaser) loop(l plan.Loop) plan.Loop {
	l.Instrs = slices.Clone(l.Instrs)
	for i, in := range l.Instrs {
		if in.Draws() {
			l.Instrs[i].Ordinal = r.ordinal(in.Ordinal)
		}
	}
	return l
}

func (r *rebaser) gemm(original *plan.GEMM) *plan.GEMM {
	p := *original
	p.Epilogue = r.loop(p.Epilogue)
	return &p
}

func (r *rebaser) attention(a plan.Attention) plan.Attention {
	if a.Dropout.Scale != 0 {
		a.Dropout.Ordinal = r.ordinal(a.Dropout.Ordinal)
	}
	if a.Score != nil {
		a.Score = &plan.Score{Loop: r.loop(a.Score.Loop), Value: a.Score.Value, Slope: a.Score.Slope}
	}
	return a
}
