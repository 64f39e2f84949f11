package plan

import (
	"fmt"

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
