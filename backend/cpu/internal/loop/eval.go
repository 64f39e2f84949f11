package loop

import (
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/work"
)

// Sums holds a rectangle of a product, and of the second product if there is one.
type Sums [2]simd.Operand

// Hint has the next multiplication prefetch what an epilogue reads and writes for r.
func (p *Program) Hint(w *work.Worker, r tile.Rect) {
	for _, v := range p.streams {
		rows := v.Rows.Run(r.Row, 1)
		w.Hint(v.Origin(), rows.Offset+v.Cols.Run(r.Col, 1).Offset, rows.Stride)
	}
}

// Finish runs an epilogue on r, whose products are in sums.
func (p *Program) Finish(w *work.Worker, r tile.Rect, sums *Sums) {
	for i := 0; i < r.Rows; i += p.TileRows {
		for j := 0; j < r.Cols; j += p.TileCols {
			part := *sums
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
func (p *Program) eval(w *work.Worker, r tile.Rect, sums *Sums) {
	values, step, across := w.Values, p.set.Bytes(), p.set.Vectors(r.Cols)
	whole := across*p.set.Lanes == r.Cols
	var stored *tile.View // the target that the latest value was computed into
	for i := range p.ops {
		o := &p.ops[i]
		switch o.action {
		case constant:
			values[o.value] = o.fixed
			continue
		case first, second:
			values[o.value] = sums[o.action-first]
			continue
		case storeEach:
			if o.view != stored {
				o.view.Store(values[o.x], r)
			}
			continue
		case storeRow:
			o.view.Store(values[o.x], tile.Rect{Row: r.Row, Col: r.Col / p.TileCols, Rows: r.Rows, Cols: 1})
			continue
		case sumColumns:
			p.set.ColumnSum(r.Rows, across, p.set.Dense(w.Scratch(o.home), r.Cols), values[o.x])
			continue
		case yield:
			p.set.Copy(r.Rows, across, sums[o.store], values[o.x])
			continue
		case apply, load, generate, reduceRow:
		}

		rows, vectors := p.extent(o.shape, r.Rows, across)
		own := tile.Rect{Row: r.Row, Col: r.Col, Rows: rows, Cols: r.Cols}
		if o.action == load && o.shape&byCol != 0 && !o.copied {
			if in, ok := o.view.Alias(own); ok {
				values[o.value] = in
				continue
			}
		}
		dst := simd.Operand{At: w.Scratch(o.home)}
		if o.shape&byRow != 0 {
			dst.Row = vectors * step
		}
		if o.shape&byCol != 0 {
			dst.Step = step
			if o.target != nil && whole && rows == r.Rows {
				if out, ok := o.target.Alias(r); ok {
					dst, stored = out, o.target
				}
			}
		}
		switch {
		case o.action == apply:
			o.kernel(rows, vectors, dst, values[o.x], values[o.y], values[o.z])
		case o.action == reduceRow:
			o.reduce(rows, r.Cols, dst, values[o.x])
		case o.action == load && o.shape&byCol != 0:
			o.view.Load(dst, own)
		case o.action == load:
			o.view.Splat(dst, own)
		case o.shape&byCol != 0:
			o.source.Fill(w, dst, own)
		default:
			own.Cols = 1
			o.source.Fill(w, dst, own)
			p.set.Splat(rows, 1, dst, dst)
		}
		values[o.value] = dst
	}
}
