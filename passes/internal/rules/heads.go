package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// heads holds an attention's operands as [batch, head, position, column].
type heads struct{ q, k, v *graph.Value }

func (h heads) scores() graph.Type {
	return graph.Type{DType: h.q.DType, Shape: h.q.Shape.With(3, h.k.Dim(2))}
}

// perHead returns a tensor of the weights' shape as [1, count, 1, 1], or nil if it differs between batch entries.
func perHead(b *graph.Builder, v *graph.Value, count int) *graph.Value {
	queries, keys := v.Dim(-2), v.Dim(-1)
	v = b.Reshape(v, v.Len()/queries/keys/count, count, queries, keys)
	if extent := view.Extent(v); extent.Len() > extent[1] {
		return nil
	}
	return view.Narrow(b, v, graph.Shape{1, count, 1, 1})
}

// arrangeHeads splits the leading axes, which the user may have merged, into
// batch and heads so that the kernel can read the operands in place. Where
// neighbouring heads repeat one key and value, it keeps a single copy.
func arrangeHeads(b *graph.Builder, weights graph.Shape, given heads, mask operand, sink *graph.Value) heads {
	q, k, v := given.q, given.k, given.v
	matrices := weights[:len(weights)-2].Len()
	group := layout.GCD(repeats(k), repeats(v))
	all := []layout.Layout{matrixModes(q, view.All), matrixModes(k, view.All), matrixModes(v, view.All)}
	for _, term := range mask.terms {
		all = append(all, matrixModes(term.value, view.All))
	}

	candidates := []int{matrices}
	if len(weights) > 3 {
		candidates = []int{weights[len(weights)-3], matrices}
	}
	for _, modes := range all {
		for i := range modes {
			candidates = append(candidates, modes[i:].Len())
		}
	}
	if sink != nil {
		candidates = slices.DeleteFunc(candidates, func(count int) bool { return perHead(b, sink, count) == nil })
	}
	// cost counts the operands that would have to be copied.
	cost := func(count int) (copies int) {
		for i, modes := range all {
			batch, head, ok := modes.Split(count)
			if ok && (i == 1 || i == 2) {
				head, _, ok = head.Split(layout.GCD(group, count))
			}
			if !ok || len(batch) > 1 || len(head) > 1 {
				copies++
			}
		}
		return copies
	}
	count := slices.MinFunc(candidates, func(x, y int) int { return cost(x) - cost(y) })
	group = layout.GCD(group, count)

	kv := func(x *graph.Value) *graph.Value {
		shape := graph.Shape{matrices / count, count / group, x.Dim(-2), x.Dim(-1)}
		if group == 1 {
			return b.Reshape(x, shape...)
		}
		base, l := view.Of(x, view.Repetitions)
		axes, _ := l.Modes.Axes(graph.Shape{matrices / group, group, x.Dim(-2) * x.Dim(-1)})
		return view.Build(b, base, layout.Join(0, axes[0], axes[2]), shape)
	}
	return heads{b.Reshape(q, matrices/count, count, q.Dim(-2), q.Dim(-1)), kv(k), kv(v)}
}

// matrixModes says how the matrices of v lie in the tensor that it views; nil if strides cannot.
func matrixModes(v *graph.Value, through []graph.Op) layout.Layout {
	_, l := view.Of(v, through)
	modes, _, _ := l.Modes.Split(v.Dim(-2) * v.Dim(-1))
	return modes
}

// repeats is the number of times in a row that v holds each of its matrices.
func repeats(v *graph.Value) int {
	if inner := matrixModes(v, view.Repetitions).Inner(); inner.Stride == 0 {
		return inner.Size
	}
	return 1
}
