package plan

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout"
)

// View addresses a buffer by row and column.
type View struct {
	Buffer     *Buffer
	Offset     int // in elements
	Rows, Cols layout.Layout
}

// Dense views a buffer as a row-major matrix.
func Dense(b *Buffer, rows, cols int) View {
	return View{Buffer: b, Rows: layout.Of(rows, cols), Cols: layout.Dense(cols)}
}

// At is the index in the buffer of an element.
func (v View) At(row, col int) int { return v.Offset + v.Rows.At(row) + v.Cols.At(col) }

func (v View) String() string {
	return fmt.Sprintf("%s[%v, %v]", place(v.Buffer, v.Offset), v.Rows, v.Cols)
}

func place(b *Buffer, offset int) string {
	name := "index"
	if b != nil {
		name = fmt.Sprintf("b%d", b.ID)
	}
	if offset != 0 {
		name += fmt.Sprintf("+%d", offset)
	}
	return name
}

// Equal reports whether two views have the same elements in the same places.
func (v View) Equal(w View) bool {
	return v.Buffer == w.Buffer && v.Offset == w.Offset && slices.Equal(v.Rows.Coalesce(), w.Rows.Coalesce()) && slices.Equal(v.Cols.Coalesce(), w.Cols.Coalesce())
}

// Span returns the least index that v reaches, and one more than the greatest.
func (v View) Span() (from, to int) {
	from, to = v.Offset, v.Offset+1
	for _, modes := range []layout.Layout{v.Rows, v.Cols} {
		for _, m := range modes {
			from, to = from+(m.Size-1)*min(m.Stride, 0), to+(m.Size-1)*max(m.Stride, 0)
		}
	}
	return from, to
}

// Overlaps reports whether two views may share an element. It tells apart ranges of a buffer, and ranges of its columns.
func (v View) Overlaps(w View) bool {
	from, to := v.Span()
	otherFrom, otherTo := w.Span()
	if v.Buffer != w.Buffer || to <= otherFrom || otherTo <= from {
		return false
	}
	pitch := 0
	for _, m := range slices.Concat(v.Rows, v.Cols) {
		pitch = max(pitch, m.Stride)
	}
	if pitch == 0 {
		return true
	}
	from, to = v.columns(pitch)
	otherFrom, otherTo = w.columns(pitch)
	return max(to, otherTo) > pitch || from < otherTo && otherFrom < to
}

// columns is Span within rows of the given pitch. It ends beyond the pitch if v may wrap around.
func (v View) columns(pitch int) (from, to int) {
	v.Rows, v.Cols = nil, slices.DeleteFunc(slices.Concat(v.Rows, v.Cols), func(m layout.Mode) bool { return m.Stride%pitch == 0 })
	from, to = v.Span()
	return from % pitch, from%pitch + to - from
}
