package plan

import (
	"fmt"
	"strings"
)

// Dim is one digit of an index, with the distance in elements between its
// values. A stride may be zero (a broadcast) or negative (a reversal).
type Dim struct{ Size, Stride int }

// Dims maps an index to an offset: the index is split into digits, outermost
// first, and each is multiplied by its stride. In a plan no digit has size 1
// and neighbours that could be one digit are; so an index of extent 1 has none.
type Dims []Dim

// Len is the extent of the index.
func (d Dims) Len() int {
	n := 1
	for _, x := range d {
		n *= x.Size
	}
	return n
}

// At is the offset of index i.
func (d Dims) At(i int) int {
	offset := 0
	for k := len(d) - 1; k >= 0; k-- {
		offset += i % d[k].Size * d[k].Stride
		i /= d[k].Size
	}
	return offset
}

// Stride returns the distance between consecutive indices, if there is just
// one. It is 0 for an index of extent 1.
func (d Dims) Stride() (stride int, ok bool) {
	switch len(d) {
	case 0:
		return 0, true
	case 1:
		return d[0].Stride, true
	}
	return 0, false
}

// Fixed reports whether every index has the same offset.
func (d Dims) Fixed() bool {
	stride, ok := d.Stride()
	return ok && stride == 0
}

// Merged returns the same mapping with as few digits as possible.
func (d Dims) Merged() Dims {
	var out Dims
	for _, x := range d {
		switch last := len(out) - 1; {
		case x.Size == 1:
		case last >= 0 && out[last].Stride == x.Size*x.Stride:
			out[last] = Dim{out[last].Size * x.Size, x.Stride}
		default:
			out = append(out, x)
		}
	}
	return out
}

// Split factors the index as outer*n + inner, if the digits allow it.
func (d Dims) Split(n int) (outer, inner Dims, ok bool) {
	k := len(d)
	for ; n > 1 && k > 0 && n%d[k-1].Size == 0; k-- {
		n /= d[k-1].Size
	}
	if n == 1 {
		return d[:k:k], d[k:], true
	}
	if k == 0 || d[k-1].Size%n != 0 {
		return nil, nil, false
	}
	x := d[k-1]
	return append(d[:k-1:k-1], Dim{x.Size / n, x.Stride * n}), append(Dims{{n, x.Stride}}, d[k:]...), true
}

func (d Dims) String() string {
	if len(d) == 0 {
		return "1"
	}
	parts := make([]string, len(d))
	for i, x := range d {
		parts[i] = fmt.Sprintf("%d:%d", x.Size, x.Stride)
	}
	return strings.Join(parts, " ")
}

// View addresses a buffer by row and column.
type View struct {
	Buffer     *Buffer
	Offset     int // in elements
	Rows, Cols Dims
}

// Dense views a buffer as a row-major matrix.
func Dense(b *Buffer, rows, cols int) View {
	return View{Buffer: b, Rows: Dims{{rows, cols}}.Merged(), Cols: Dims{{cols, 1}}.Merged()}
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
