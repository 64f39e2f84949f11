package layout

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Affine is a layout with an offset. It maps the row-major position of each element of
// a tensor to its place in another, or in memory. It has no shape, so a reshape leaves it as it is.
type Affine struct {
	Offset int
	Modes  Layout
}

// Join returns the Affine of a tensor whose axes have the given layouts.
func Join(offset int, axes ...Layout) Affine { return Affine{offset, Concat(axes...)} }

// Equal reports whether both pick the same elements in the same order.
func (a Affine) Equal(b Affine) bool { return a.Offset == b.Offset && slices.Equal(a.Modes, b.Modes) }

// InOrder reports whether a maps each position to itself.
func (a Affine) InOrder() bool {
	return a.Offset == 0 && (len(a.Modes) == 0 || len(a.Modes) == 1 && a.Modes[0].Stride == 1)
}

// Along says how one axis of a view moves through the tensor that it is a view of.
type Along struct{ Axis, Step int }

// Walk describes a view, of the shape To, of a tensor of the shape From. Its first element
// is at the index Start, or at the origin if that is nil, and its axis i moves as Along[i] says.
// The zero Walk leaves every element at its position, as a reshape does.
type Walk struct {
	From, To, Start []int
	Along           []Along
}

// Identity reports whether w is the zero Walk.
func (w Walk) Identity() bool { return len(w.From) == 0 }

// Transpose is the view whose axis i is axis axes[i] of the shape.
func Transpose(shape, axes []int) Walk {
	w := Walk{From: shape, To: make([]int, len(axes)), Along: make([]Along, len(axes))}
	for i, axis := range axes {
		w.To[i], w.Along[i] = shape[axis], Along{axis, 1}
	}
	return w
}

// Slice is the view that takes the indices start, start+step, ... of each axis. A nil step is 1 throughout.
func Slice(from, to, start, step []int) Walk {
	w := Walk{from, to, start, make([]Along, len(from))}
	for i := range w.Along {
		if w.Along[i] = (Along{i, 1}); step != nil {
			w.Along[i].Step = step[i]
		}
	}
	return w
}

// Broadcast is the view that repeats the axes of size 1.
func Broadcast(from, to []int) Walk {
	w := Walk{From: from, To: to, Along: make([]Along, len(from))}
	for i, size := range from {
		w.Along[i] = Along{i, min(size-1, 1)}
	}
	return w
}

// Inverse undoes w, which must be a Transpose or the zero Walk.
func (w Walk) Inverse() Walk {
	axes := make([]int, len(w.Along))
	for i, move := range w.Along {
		axes[move.Axis] = i
	}
	return Transpose(w.To, axes)
}

// ByStride returns the Transpose of l's modes that puts the largest strides outermost, so
// that l then runs through memory front to back. It is the zero Walk if l does so already.
func (l Layout) ByStride() Walk {
	if slices.IsSortedFunc(l, func(x, y Mode) int { return cmp.Compare(y.Stride, x.Stride) }) {
		return Walk{}
	}
	sizes, axes := lists.Map(l, func(m Mode) int { return m.Size }), lists.Iota(len(l))
	slices.SortStableFunc(axes, func(i, j int) int { return cmp.Compare(l[j].Stride, l[i].Stride) })
	return Transpose(sizes, axes)
}

// Compose returns the Affine of the view w of the tensor that a addresses. It may fail
// where an axis of that tensor has other than one stride; so never if a is InOrder.
func (a Affine) Compose(w Walk) (Affine, bool) {
	if w.Identity() {
		return a, true
	}
	axes, ok := a.Modes.Axes(w.From)
	if !ok {
		return a, false
	}
	out, moved := Affine{Offset: a.Offset}, make([]bool, len(axes))
	for axis, index := range w.Start {
		out.Offset += axes[axis].At(index)
	}
	for i, move := range w.Along {
		size, modes := w.To[i], axes[move.Axis]
		if stride, single := modes.Stride(); single || size == 1 || move.Step == 0 {
			out.Modes = append(out.Modes, Mode{size, stride * move.Step})
			continue
		}
		start := 0
		if w.Start != nil {
			start = w.Start[move.Axis]
		}
		// Two moves along one axis, as of overlapping windows, would carry from mode to mode.
		if modes, ok = modes.interval(start, size); !ok || move.Step != 1 || moved[move.Axis] {
			return a, false
		}
		out.Modes, moved[move.Axis] = append(out.Modes, modes...), true
	}
	out.Modes = out.Modes.Coalesce()
	return out, true
}

// interval returns the layout of size consecutive indices, relative to the offset of
// the first. They must fill whole values of the outermost mode in which they differ.
func (l Layout) interval(start, size int) (Layout, bool) {
	inner := l[1:].Len()
	if len(l) > 1 && start%inner+size <= inner {
		return l[1:].interval(start%inner, size)
	}
	return append(Layout{{size / inner, l[0].Stride}}, l[1:]...), start%inner == 0 && size%inner == 0
}

// Pitched returns the Affine of the same elements once the memory's rows of `width`
// elements have been moved to lie `pitch` apart. It fails if a's steps cross rows unevenly.
func (a Affine) Pitched(width, pitch int) (Affine, bool) {
	first := a.Offset % width
	out, last := Affine{Offset: a.Offset/width*pitch + first}, first
	for _, m := range a.Modes {
		if m.Stride%width == 0 {
			out.Modes = append(out.Modes, Mode{m.Size, m.Stride / width * pitch})
			continue
		}
		if perRow := width / m.Stride; perRow > 0 && width%m.Stride == 0 && m.Size%perRow == 0 {
			out.Modes, m.Size = append(out.Modes, Mode{m.Size / perRow, pitch}), perRow
		}
		reach := (m.Size - 1) * m.Stride
		out.Modes, first, last = append(out.Modes, m), first+min(reach, 0), last+max(reach, 0)
	}
	out.Modes = out.Modes.Coalesce()
	return out, first >= 0 && last < width
}
