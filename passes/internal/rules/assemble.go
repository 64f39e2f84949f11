package rules

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Assembly spares the copies of Concat, Pad and Gather. Gorgonia has no public
// repeat, so users write one with those; and each slice's gradient is a Pad.
var Assembly = []*match.Rule{
	simplify("concat", match.OneOf(graph.Concat), flattenConcat),
	simplify("concat", match.OneOf(graph.Concat), func(m *match.Match) *graph.Value {
		return joinViews(m.B, m.Root.Node.Axes[0], m.Root.Node.In...)
	}),
	simplify("rotary", match.Op(graph.Concat, match.Op(graph.Neg, match.Any("second")), match.Any("first")), rotatedHalves),
	simplify("concat", match.OneOf(graph.Concat), concatOfRepeats),
	simplify("concat", match.Op(graph.Slice, match.OneOf(graph.Concat).As("whole")), sliceOfConcat),
	simplify("repeat", match.Op(graph.Gather, anyX, match.OneOf(graph.Const, graph.Fill).As("indices")), gatherOfRepeats),
	simplify("pads", match.Op(graph.Pad, anyX), fullPad),
	simplify("pads", match.Op(graph.Slice, match.Op(graph.Pad, anyX).As("pad")), func(m *match.Match) *graph.Value {
		if blockOf(m.Root.Node).equal(blockOf(m.Value("pad").Node)) {
			return m.Value("x")
		}
		return nil
	}),
	simplify("pads", match.OneOf(graph.Add), sumOfPads),
}

// leaves returns the operands of the tree of nodes that are like the root and
// feed only each other. It returns nil below the top of a tree, so that a long
// one is walked once.
func leaves(m *match.Match, alike func(n *graph.Node) bool) []*graph.Value {
	if user := m.SoleUser(m.Root); user != nil && alike(user) {
		return nil
	}
	var found []*graph.Value
	var walk func(n *graph.Node)
	walk = func(n *graph.Node) {
		for _, v := range n.In {
			if alike(v.Node) && m.SoleUser(v) != nil {
				walk(v.Node)
			} else {
				found = append(found, v)
			}
		}
	}
	walk(m.Root.Node)
	return found
}

func flattenConcat(m *match.Match) *graph.Value {
	axis := m.Root.Node.Axes[0]
	parts := leaves(m, func(n *graph.Node) bool { return n.Op == graph.Concat && n.Axes[0] == axis })
	if len(parts) != 1 && len(parts) <= len(m.Root.Node.In) {
		return nil
	}
	return m.B.Concat(axis, parts...)
}

// joinViews returns the concatenation of evenly spaced views of one tensor as one view, or nil.
func joinViews(b *graph.Builder, axis int, parts ...*graph.Value) *graph.Value {
	base, first := view.Of(parts[0], view.All)
	spacing := 0
	for i, part := range parts[1:] {
		other, l := view.Of(part, view.All)
		if i == 0 {
			spacing = l.Offset - first.Offset
		}
		if other != base || !part.Equal(parts[0].Type) || !l.Equal(layout.Affine{Offset: first.Offset + (i+1)*spacing, Modes: first.Modes}) {
			return nil
		}
	}
	axes, ok := first.Modes.Axes(parts[0].Shape)
	if !ok || spacing == 0 {
		return nil
	}
	joined := layout.Join(first.Offset, slices.Insert(axes, axis, layout.Of(len(parts), spacing))...)
	return view.Build(b, base, joined, parts[0].Shape.With(axis, len(parts)*parts[0].Shape[axis]))
}

// rotatedHalves turns the (-second half, first half) of a rotary embedding into
// a view with the halves swapped, times signs. That needs no copy, and can be
// part of the epilogue of the matmul that comes before.
func rotatedHalves(m *match.Match) *graph.Value {
	b, axis, shape := m.B, m.Root.Node.Axes[0], m.Root.Shape
	whole := joinViews(b, axis, m.Value("first"), m.Value("second"))
	if whole == nil {
		return nil
	}
	half := shape[axis] / 2
	halves := b.Reshape(whole, slices.Concat(shape[:axis], graph.Shape{2, half}, shape[axis+1:])...)
	signs := graph.NewTensor(graph.Type{DType: whole.DType, Shape: slices.Repeat(graph.Shape{1}, len(shape)).With(axis, 2*half)},
		slices.Concat(slices.Repeat([]float64{-1}, half), slices.Repeat([]float64{1}, half)))
	return b.Op(graph.Mul, b.Reshape(b.Slice(halves, axis, 1, -1, 2), shape...), b.Broadcast(b.Const(signs), shape))
}

// fullPad turns a pad that leaves no gap into a view: its operand, reversed where the steps are negative.
func fullPad(m *match.Match) *graph.Value {
	if x := m.Value("x"); x.Len() == m.Root.Len() {
		return blockOf(m.Root.Node).slice(m.B, x)
	}
	return nil
}

// concatOfRepeats turns a, a, b, b into a broadcast of a, b.
func concatOfRepeats(m *match.Match) *graph.Value {
	parts, axis := m.Root.Node.In, m.Root.Node.Axes[0]
	distinct := slices.Compact(slices.Clone(parts))
	times := len(parts) / len(distinct)
	if times == 1 || len(parts)%len(distinct) != 0 {
		return nil
	}
	for i, part := range parts {
		if part != distinct[i/times] || !part.Equal(parts[0].Type) {
			return nil
		}
	}
	return repeat(m.B, m.B.Concat(axis, distinct...), axis, len(distinct), times)
}

// repeat cuts an axis of x into parts, and gives each several times in a row.
func repeat(b *graph.Builder, x *graph.Value, axis, parts, times int) *graph.Value {
	split := slices.Concat(x.Shape[:axis], graph.Shape{parts, 1, x.Shape[axis] / parts}, x.Shape[axis+1:])
	return b.Reshape(b.Broadcast(b.Reshape(x, split...), split.With(axis+1, times)), x.Shape.With(axis, x.Shape[axis]*times)...)
}

// gatherOfRepeats recognizes the indices 0, 0, 1, 1, ...
func gatherOfRepeats(m *match.Match) *graph.Value {
	x, indices, axis := m.Value("x"), m.Value("indices"), m.Root.Node.Axes[0]
	times := indices.Len() / x.Shape[axis]
	if indices.Len()%x.Shape[axis] != 0 {
		return nil
	}
	at := graph.Tensor{Type: indices.Type, Bytes: indices.Node.Data}.At
	if only, ok := indices.Uniform(); ok {
		at = func(int) float64 { return only }
	}
	for i := range indices.Len() {
		if at(i) != float64(i/times) {
			return nil
		}
	}
	return repeat(m.B, x, axis, x.Shape[axis], times)
}

// sliceOfConcat reads a slice that lies within one part from that part.
func sliceOfConcat(m *match.Match) *graph.Value {
	whole, k := m.Value("whole").Node, blockOf(m.Root.Node)
	axis := whole.Axes[0]
	for _, part := range whole.In {
		size, first := part.Shape[axis], k.start[axis]
		if last := first + (k.shape[axis]-1)*k.step[axis]; min(first, last) >= 0 && max(first, last) < size {
			return k.slice(m.B, part)
		}
		k.start[axis] -= size
	}
	return nil
}

// patch is a value that a sum holds in a block, with zeros around it.
type patch struct {
	block
	value *graph.Value
}

// sumOfPads joins the pads of a sum that touch. Where they tile the result, no pad is left.
func sumOfPads(m *match.Match) *graph.Value {
	var patches []patch
	var others []*graph.Value
	for _, v := range leaves(m, func(n *graph.Node) bool { return n.Op == graph.Add }) {
		if n := v.Node; n.Op == graph.Pad && n.Value == 0 {
			patches = append(patches, patch{blockOf(n), n.In[0]})
		} else {
			others = append(others, v)
		}
	}
	before := len(patches)
	if before < 2 {
		return nil
	}
	for axis := m.Root.Rank() - 1; axis >= 0; axis-- {
		patches = joinAlong(m.B, patches, axis)
	}
	if len(patches) == before {
		return nil
	}
	for _, p := range patches {
		others = append(others, m.B.With(graph.Pad, graph.Attrs{Type: m.Root.Type, Start: p.start, Step: p.step}, p.value))
	}
	sum := others[0]
	for _, v := range others[1:] {
		sum = m.B.Op(graph.Add, sum, v)
	}
	return sum
}

// joinAlong merges patches that agree on every other axis, and on this one
// coincide, follow one another or interleave.
func joinAlong(b *graph.Builder, patches []patch, axis int) []patch {
	rows := lists.GroupBy(patches, func(p patch) string {
		return fmt.Sprint(p.shape.With(axis, 0), graph.Shape(p.start).With(axis, 0), p.step)
	})
	var joined []patch
	for _, row := range rows {
		slices.SortStableFunc(row, func(p, q patch) int { return cmp.Compare(p.start[axis], q.start[axis]) })
		for row = addCoinciding(b, row); len(row) > 0; {
			p, n := joinFirst(b, row, axis)
			joined, row = append(joined, p), row[n:]
		}
	}
	return joined
}

func addCoinciding(b *graph.Builder, row []patch) []patch {
	out := row[:1]
	for _, p := range row[1:] {
		if last := &out[len(out)-1]; last.equal(p.block) {
			last.value = b.Op(graph.Add, last.value, p.value)
		} else {
			out = append(out, p)
		}
	}
	return out
}

// joinFirst merges as many patches from the front of a sorted row as it can, and says how many.
func joinFirst(b *graph.Builder, row []patch, axis int) (patch, int) {
	first, step := row[0], row[0].step[axis]
	parts := []*graph.Value{first.value}
	if step == 1 {
		for i := 1; i < len(row) && row[i].start[axis] == row[i-1].start[axis]+row[i-1].shape[axis]; i++ {
			parts = append(parts, row[i].value)
		}
		first.value = b.Concat(axis, parts...)
		first.shape = first.value.Shape
		return first, len(parts)
	}
	if step < 0 || len(row) < step {
		return first, 1
	}
	parts = nil
	for i, p := range row[:step] {
		if p.start[axis] != first.start[axis]+i || p.shape[axis] != first.shape[axis] {
			return first, 1
		}
		parts = append(parts, b.Reshape(p.value, slices.Insert(slices.Clone(p.shape), axis+1, 1)...))
	}
	first.shape, first.step = first.shape.With(axis, step*first.shape[axis]), graph.Shape(first.step).With(axis, 1)
	first.value = b.Reshape(b.Concat(axis+1, parts...), first.shape...)
	return first, step
}
