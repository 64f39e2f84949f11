package view

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
)

// Layout maps the row-major index of a view to that of its base. It has no
// shape, so reshapes leave it alone, and equal mappings have equal layouts.
type Layout struct {
	Offset int
	Dims   layout.Layout
}

// Dense is the layout of n elements in order.
func Dense(n int) Layout { return Join(0, Axis(n, 1)) }

// Axis describes an axis with one stride.
func Axis(size, stride int) layout.Layout { return layout.Layout{{Size: size, Stride: stride}} }

// Join returns the layout that has the given axes, outermost first.
func Join(offset int, axes ...layout.Layout) Layout {
	return Layout{offset, slices.Concat(axes...).Coalesce()}
}

// Equal reports whether both layouts pick the same elements in the same order.
func (l Layout) Equal(m Layout) bool { return l.Offset == m.Offset && slices.Equal(l.Dims, m.Dims) }

// InOrder reports whether l picks the first elements of its base, in order.
func (l Layout) InOrder() bool { return l.Equal(Dense(l.Dims.Len())) }

// Axes shares out the digits among the axes of a shape, if they allow it.
func (l Layout) Axes(shape graph.Shape) ([]layout.Layout, bool) {
	axes, rest := make([]layout.Layout, len(shape)), l.Dims
	for i, size := range slices.Backward(shape) {
		var ok bool
		if rest, axes[i], ok = rest.Split(size); !ok {
			return nil, false
		}
	}
	return axes, true
}

// then returns the layout of n's result, given that l is its operand's.
func (l Layout) then(n *graph.Node) (Layout, bool) {
	if n.Op == graph.Reshape {
		return l, true
	}
	from, ok := l.Axes(n.In[0].Shape)
	if !ok {
		return l, false
	}
	start, along := n.Walk()
	to := make([]layout.Layout, len(along))
	for i, a := range along {
		size, digits := n.Out[0].Shape[i], from[a.Axis]
		l.Offset += digits.At(start[a.Axis])
		switch stride, single := digits.Stride(); {
		case single || size == 1:
			to[i] = Axis(size, stride*a.Step)
		case a.Step == 1 && start[a.Axis]%size == 0: // one block of an axis with several digits
			if _, to[i], ok = digits.Split(size); !ok {
				return l, false
			}
		default:
			return l, false
		}
	}
	return Join(l.Offset, to...), true
}

// Build returns the view of base that has this layout and the given shape, or
// nil if it takes more than one slice, transpose and broadcast. It never fails
// for a layout made by Repetitions, with or without some of its zero strides.
func (l Layout) Build(b *graph.Builder, base *graph.Value, shape graph.Shape) *graph.Value {
	// Digits that follow the axes of shape spare a reshape at the end.
	if axes, ok := l.Axes(shape); ok {
		for i := range axes {
			if len(axes[i]) == 0 {
				axes[i] = Axis(1, 0)
			}
		}
		if v := build(b, base, l.Offset, slices.Concat(axes...)); v != nil {
			return b.Reshape(v, shape...)
		}
	}
	if v := build(b, base, l.Offset, l.Dims); v != nil {
		return b.Reshape(v, shape...)
	}
	return nil
}

// build returns a view with one axis for each digit.
func build(b *graph.Builder, base *graph.Value, offset int, digits layout.Layout) *graph.Value {
	var moving []int // the digits with a stride, in the order that the base has them
	sizes, distinct := make(graph.Shape, len(digits)), make(graph.Shape, len(digits))
	for i, d := range digits {
		sizes[i], distinct[i] = d.Size, 1
		if d.Stride != 0 {
			moving, distinct[i] = append(moving, i), d.Size
		}
	}
	slices.SortFunc(moving, func(i, j int) int { return cmp.Compare(digits[j].Stride, digits[i].Stride) })

	var grid, block graph.Shape
	var start []int
	span := base.Len()
	nest := func(size, stride int) bool {
		if stride < 1 || span%stride != 0 || offset/stride+size > span/stride {
			return false
		}
		grid, block, start = append(grid, span/stride), append(block, size), append(start, offset/stride)
		span, offset = stride, offset%stride
		return true
	}
	for _, i := range moving {
		if !nest(digits[i].Size, digits[i].Stride) {
			return nil
		}
	}
	if span > 1 && !nest(1, 1) {
		return nil
	}

	v := b.Reshape(base, grid...)
	if block.Len() < base.Len() {
		part := graph.Type{DType: v.DType, Shape: block}
		v = b.With(graph.Slice, graph.Attrs{Type: part, Start: start, Step: slices.Repeat([]int{1}, len(grid))}, v)
		v = b.Reshape(v, block[:len(moving)]...)
	}
	if !slices.IsSorted(moving) {
		order := make([]int, len(moving))
		for i, digit := range slices.Sorted(slices.Values(moving)) {
			order[i] = slices.Index(moving, digit)
		}
		v = b.Transpose(v, order...)
	}
	return b.Broadcast(b.Reshape(v, distinct...), sizes)
}
