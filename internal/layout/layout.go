// Package layout is the algebra of layouts: maps from an index to an offset, as in CuTe.
// The passes use it to see through views, lowering to turn views into strides, and
// the back ends to address memory.
package layout

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Mode is one factor of an index, with the distance in elements between its
// values. A stride may be zero (a broadcast) or negative (a reversal).
type Mode struct{ Size, Stride int }

// Layout maps an index to an offset: the index is split into modes, outermost
// first, and each is multiplied by its stride. Coalesced layouts, which are those
// that this package builds and that plans hold, are equal if their mappings are.
type Layout []Mode

// Of is the layout of size elements that lie stride apart.
func Of(size, stride int) Layout { return Layout{{size, stride}}.Coalesce() }

// Dense is the layout of n elements in order.
func Dense(n int) Layout { return Of(n, 1) }

// Strided is the layout of a tensor that has one stride for each axis.
func Strided(shape, strides []int) Layout {
	l := make(Layout, len(shape))
	for i := range l {
		l[i] = Mode{shape[i], strides[i]}
	}
	return l.Coalesce()
}

// Concat is the layout of a tensor whose axes have the given layouts. It undoes Axes.
func Concat(axes ...Layout) Layout { return slices.Concat(axes...).Coalesce() }

// Len is the extent of the index.
func (l Layout) Len() int {
	n := 1
	for _, m := range l {
		n *= m.Size
	}
	return n
}

// Distinct is Len without the modes that only repeat: the number of different offsets, unless modes overlap.
func (l Layout) Distinct() int {
	n := 1
	for _, m := range l {
		if m.Stride != 0 {
			n *= m.Size
		}
	}
	return n
}

// At is the offset of index i.
func (l Layout) At(i int) int {
	offset := 0
	for k := len(l) - 1; k >= 0; k-- {
		offset += i % l[k].Size * l[k].Stride
		i /= l[k].Size
	}
	return offset
}

// Stride returns the distance between consecutive indices, if there is just
// one. It is 0 for an index of extent 1.
func (l Layout) Stride() (stride int, ok bool) {
	switch len(l) {
	case 0:
		return 0, true
	case 1:
		return l[0].Stride, true
	}
	return 0, false
}

// Inner is the mode that changes fastest. For an index of extent 1 it has that size, and no stride.
func (l Layout) Inner() Mode {
	if len(l) == 0 {
		return Mode{Size: 1}
	}
	return l[len(l)-1]
}

// Fixed reports whether every index has the same offset.
func (l Layout) Fixed() bool {
	stride, ok := l.Stride()
	return ok && stride == 0
}

// Coalesce returns the same mapping with as few modes as possible: none of size 1, and no neighbours that could be one.
func (l Layout) Coalesce() Layout {
	var out Layout
	for _, m := range l {
		switch last := len(out) - 1; {
		case m.Size == 1:
		case last >= 0 && out[last].Stride == m.Size*m.Stride:
			out[last] = Mode{out[last].Size * m.Size, m.Stride}
		default:
			out = append(out, m)
		}
	}
	return out
}

// Split factors the index as outer*n + inner, if the modes allow it.
func (l Layout) Split(n int) (outer, inner Layout, ok bool) {
	k := len(l)
	for ; n > 1 && k > 0 && n%l[k-1].Size == 0; k-- {
		n /= l[k-1].Size
	}
	if n == 1 {
		return l[:k:k], l[k:], true
	}
	if k == 0 || l[k-1].Size%n != 0 {
		return nil, nil, false
	}
	m := l[k-1]
	return append(l[:k-1:k-1], Mode{m.Size / n, m.Stride * n}), append(Layout{{n, m.Stride}}, l[k:]...), true
}

// Axes takes the index as the row-major position in a shape, and returns the
// layout of each axis. It fails if the offset is no sum of one term for each axis.
func (l Layout) Axes(shape []int) ([]Layout, bool) {
	axes := make([]Layout, len(shape))
	for i, size := range slices.Backward(shape) {
		var ok bool
		if l, axes[i], ok = l.Split(size); !ok {
			return nil, false
		}
	}
	return axes, true
}

func (l Layout) String() string {
	if len(l) == 0 {
		return "1"
	}
	return lists.Join(l, " ", func(m Mode) string { return fmt.Sprintf("%d:%d", m.Size, m.Stride) })
}

// GCD is the greatest common divisor: the longest inner mode that indices of all these extents can share.
func GCD(numbers ...int) int {
	divisor := 0
	for _, n := range numbers {
		for n != 0 {
			divisor, n = n, divisor%n
		}
	}
	return divisor
}
