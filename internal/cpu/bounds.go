package cpu

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/attention"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// checkBounds makes sure that w stays inside its buffers, which kernels take on trust.
func checkBounds(w plan.Work) error {
	for _, v := range viewsOf(w) {
		if v.Buffer == nil {
			continue
		}
		lo, hi := v.Offset, v.Offset
		for _, d := range slices.Concat(v.Rows, v.Cols) {
			if d.Size < 1 {
				return fmt.Errorf("view %v is empty", v)
			}
			lo, hi = lo+min(0, (d.Size-1)*d.Stride), hi+max(0, (d.Size-1)*d.Stride)
		}
		if lo < 0 || hi >= v.Buffer.Len {
			return fmt.Errorf("view %v reaches outside its buffer of %d elements", v, v.Buffer.Len)
		}
	}
	return nil
}

func viewsOf(w plan.Work) (views []plan.View) {
	switch w := w.(type) {
	case *plan.Loop:
		for _, v := range w.Views() {
			views = append(views, *v)
		}
	case *plan.GEMM:
		views = viewsOf(&w.Epilogue)
		for _, m := range w.Matrices() {
			views = append(views, plan.View{Buffer: m.Buffer, Offset: m.Offset, Rows: slices.Concat(m.Batch, m.Rows), Cols: m.Cols})
		}
	case *plan.Attention:
		return attention.Views(w)
	case *plan.AttentionGrad:
		return attention.GradViews(w)
	case *plan.TopK:
		return []plan.View{w.In, w.Values, w.Columns}
	case *plan.Overwrite:
		return indexedViews(w.Indexed)
	case *plan.Gather:
		return indexedViews(w.Indexed)
	case *plan.Scatter:
		return indexedViews(w.Indexed)
	}
	return views
}

func indexedViews(x plan.Indexed) []plan.View {
	return []plan.View{
		plan.Dense(x.Table, x.Outer*x.Size, x.Inner), plan.Dense(x.Selection, x.Outer*x.Count, x.Inner), plan.Dense(x.Indices, 1, x.Count),
	}
}
