package loop

import (
	"unsafe"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Accumulators holds a rectangle of A·B, and of A·B2 in a dual GEMM.
type Accumulators [2]simd.Operand

// Hint has the next multiplication prefetch what an epilogue reads and writes for r.
func (p *Program) Hint(w *work.Worker, r tile.Rect) {
	for _, v := range p.streams {
		rows := v.Rows.Run(r.Row, 1)
		w.Hint(v.Origin(), rows.Offset+v.Cols.Run(r.Col, 1).Offset, rows.Stride)
	}
}

// Finish runs an epilogue on r, whose accumulators are acc.
func (p *Program) Finish(w *work.Worker, r tile.Rect, acc *Accumulators) {
	for i := 0; i < r.Rows; i += p.TileRows {
		for j := 0; j < r.Cols; j += p.TileCols {
			part := *acc
			for n := range part {
				if part[n].At != nil {
					part[n].At = unsafe.Add(part[n].At, i*part[n].Row+j*p.set.Size)
				}
			}
			p.eval(w, tile.Rect{Row: r.Row + i, Col: r.Col + j, Rows: min(p.TileRows, r.Rows-i), Cols: min(p.TileCols, r.Cols-j)}, &part)
		}
	}
}

// eval computes one tile, and makes its stores other than column sums.
func (p *Program) eval(w *work.Worker, r tile.Rect, acc *Accumulators) {
	values, across := w.Values, p.set.Vectors(r.Cols)
	var stored *tile.View // a store that is done, because its value was computed in place
	ahead := r.Col + p.TileCols
	for i := range p.ops {
		switch o := &p.ops[i]; o.action {
		case constant:
			values[o.value] = o.fixed
		case first, second:
			values[o.value] = acc[o.action-first]
		case apply, load, generate, reduceRow:
			if p.prefetched != nil && o.action == apply && o.axes&plan.ByCol != 0 && ahead < r.Col+2*p.TileCols {
				p.prefetch(ahead)
				ahead += p.prefetchCols
			}
			if p.compute(w, o, r, across) {
				stored = o.target
			}
		case storeEach:
			if o.view != stored {
				o.view.Store(values[o.x], r)
			}
		case storeRow:
			o.view.Store(values[o.x], tile.Rect{Row: r.Row, Col: r.Col / p.TileCols, Rows: r.Rows, Cols: 1})
		case sumColumns:
			p.set.ColumnSum(r.Rows, across, p.set.Dense(w.Scratch(o.area), r.Cols), values[o.x])
		case yield:
			p.set.Copy(r.Rows, across, acc[o.store], values[o.x])
		}
	}
}

// compute defines o's value on r, which is across vectors wide, and reports
// whether the value went straight into o's target.
func (p *Program) compute(w *work.Worker, o *op, r tile.Rect, across int) (stored bool) {
	values, varies := w.Values, o.axes&plan.ByCol != 0
	rows, vectors := p.extent(o.axes, r.Rows, across)
	direct := o.target != nil && varies && rows == r.Rows && across*p.set.Lanes == r.Cols
	if r.Rows = rows; o.action == load && varies && !o.copied {
		if in, ok := o.view.Alias(r); ok {
			values[o.value] = in
			return false
		}
	}
	var dst simd.Operand
	if direct {
		dst, stored = o.target.Alias(r)
	}
	if !stored {
		dst = simd.Operand{At: w.Scratch(o.area)}
		if o.axes&plan.ByRow != 0 {
			dst.Row = vectors * p.set.Bytes()
		}
		if varies {
			dst.Step = p.set.Bytes()
		}
	}
	switch {
	case o.action == apply:
		o.kernel(rows, vectors, dst, values[o.x], values[o.y], values[o.z])
	case o.action == reduceRow:
		o.reduce(rows, r.Cols, dst, values[o.x])
	case o.action == load && varies:
		o.view.Load(dst, r)
	case o.action == load:
		o.view.Splat(dst, r)
	case varies:
		o.source.Fill(w, dst, r)
	default:
		r.Cols = 1
		o.source.Fill(w, dst, r)
		p.set.Splat(rows, 1, dst, dst)
	}
	values[o.value] = dst
	return stored
}
