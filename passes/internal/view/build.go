package view

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
)

// Build returns the view of base that has the layout l and the given shape, or
// nil if it takes more than one slice, transpose and broadcast. It never fails
// for a layout made by Repetitions, with or without some of its zero strides.
func Build(b *graph.Builder, base *graph.Value, l layout.Affine, shape graph.Shape) *graph.Value {
	// Modes that follow the axes of shape spare a reshape at the end.
	if axes, ok := l.Modes.Axes(shape); ok {
		for i := range axes {
			if len(axes[i]) == 0 {
				axes[i] = layout.Layout{{Size: 1}}
			}
		}
		if v := build(b, base, l.Offset, slices.Concat(axes...)); v != nil {
			return b.Reshape(v, shape...)
		}
	}
	if v := build(b, base, l.Offset, l.Modes); v != nil {
		return b.Reshape(v, shape...)
	}
	return nil
}

// build returns a view with one axis for each mode.
func build(b *graph.Builder, base *graph.Value, offset int, modes layout.Layout) *graph.Value {
	var moving []int // the modes with a stride, in the order that the base has them
	sizes, distinct := make(graph.Shape, len(modes)), make(graph.Shape, len(modes))
	for i, m := range modes {
		sizes[i], distinct[i] = m.Size, 1
		if m.Stride != 0 {
			moving, distinct[i] = append(moving, i), m.Size
		}
	}
	slices.SortFunc(moving, func(i, j int) int { return cmp.Compare(modes[j].Stride, modes[i].Stride) })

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
		if !nest(modes[i].Size, modes[i].Stride) {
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
		order := lists.Map(slices.Sorted(slices.Values(moving)), func(mode int) int { return slices.Index(moving, mode) })
		v = b.Transpose(v, order...)
	}
	return b.Broadcast(b.Reshape(v, distinct...), sizes)
}
