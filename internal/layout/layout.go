// Package layout is the algebra of layouts: maps from an index to an offset, as in CuTe.
package layout

import (
	"fmt"
	"strings"
)

// Mode is one factor of an index, with the distance in elements between its
// values. A stride may be zero (a broadcast) or negative (a reversal).
type Mode struct{ Size, Stride int }

// Layout maps an index to an offset: the index is split into modes, outermost
// first, and each is multiplied by its stride. In a plan no mode has size 1
// and neighbours that could be one mode are; so an index of extent 1 has none.
type Layout []Mode

// Len is the extent of the index.
func (d Layout) Len() int {
	n := 1
	for _, x := range d {
		n *= x.Size
	}
	return n
}

// At is the offset of index i.
func (d Layout) At(i int) int {
	offset := 0
	for k := len(d) - 1; k >= 0; k-- {
		offset += i % d[k].Size * d[k].Stride
		i /= d[k].Size
	}
	return offset
}

// Stride returns the distance between consecutive indices, if there is just
// one. It is 0 for an index of extent 1.
func (d Layout) Stride() (stride int, ok bool) {
	switch len(d) {
	case 0:
		return 0, true
	case 1:
		return d[0].Stride, true
	}
	return 0, false
}

// Fixed reports whether every index has the same offset.
func (d Layout) Fixed() bool {
	stride, ok := d.Stride()
	return ok && stride == 0
}

// Coalesce returns the same mapping with as few modes as possible.
func (d Layout) Coalesce() Layout {
	var out Layout
	for _, x := range d {
		switch last := len(out) - 1; {
		case x.Size == 1:
		case last >= 0 && out[last].Stride == x.Size*x.Stride:
			out[last] = Mode{out[last].Size * x.Size, x.Stride}
		default:
			out = append(out, x)
		}
	}
	return out
}

// Split factors the index as outer*n + inner, if the modes allow it.
func (d Layout) Split(n int) (outer, inner Layout, ok bool) {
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
	return append(d[:k-1:k-1], Mode{x.Size / n, x.Stride * n}), append(Layout{{n, x.Stride}}, d[k:]...), true
}

func (d Layout) String() string {
	if len(d) == 0 {
		return "1"
	}
	parts := make([]string, len(d))
	for i, x := range d {
		parts[i] = fmt.Sprintf("%d:%d", x.Size, x.Stride)
	}
	return strings.Join(parts, " ")
}
