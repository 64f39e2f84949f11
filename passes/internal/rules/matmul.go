package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// MatMuls reshapes matmuls and sums to do less work. The rules hide
// the shapes that the fusions look for, so they run after those.
var MatMuls = []*match.Rule{
	{Name: "transposed_product", Match: match.Op(graph.Transpose, match.Op(graph.MatMul, anyX, anyY)), Rewrite: transposedMatMul},
	simplify("shared_weights", match.OneOf(graph.MatMul, graph.DualGemmGLU), sharedWeights),
	{Name: "summed_products", Match: match.Op(graph.ReduceSum, match.Op(graph.MatMul, anyX, anyY).As("matmul")), Rewrite: summedMatMuls},
	simplify("reductions", match.OneOf(graph.ReduceSum, graph.ReduceMax), reduceRepeats),
	{Name: "reductions", Match: match.Op(graph.ReduceSum, match.Op(graph.ReduceSum, anyX).As("first")), Rewrite: func(m *match.Match) *graph.Value {
		axes := slices.Sorted(slices.Values(slices.Concat(m.Root.Node.Axes, m.Value("first").Node.Axes)))
		return m.B.Reduce(graph.ReduceSum, m.Value("x"), slices.Compact(axes)...)
	}},
}

// transposedMatMul writes (x·y)ᵀ as yᵀ·xᵀ, whose result is in the order that its users want.
func transposedMatMul(m *match.Match) *graph.Value {
	axes, r := m.Root.Node.Axes, m.Root.Rank()
	if axes[r-2] != r-1 || axes[r-1] != r-2 {
		return nil
	}
	return m.B.Op(graph.MatMul, m.B.Transpose(m.Value("y"), axes...), m.B.Transpose(m.Value("x"), axes...))
}

// flat reports whether v can take the shape with one stride on each axis, and so without a copy.
func flat(v *graph.Value, shape ...int) bool {
	base, l := view.Of(v, view.All)
	axes, ok := l.Modes.Axes(shape)
	for _, modes := range axes {
		ok = ok && len(modes) <= 1
	}
	return ok && base.Node.Op.Class() != graph.View
}

// sharedWeights turns a batch of matmuls with one right operand into a single
// tall matmul, which is faster and has a single matmul as its gradient.
func sharedWeights(m *match.Match) *graph.Value {
	n, b := m.Root.Node, m.B
	x, r := n.In[0], m.Root.Rank()
	rows, depth, cols := x.Len()/x.Dim(-1), x.Dim(-1), m.Root.Dim(-1)
	if r == 2 || !flat(x, rows, depth) {
		return nil
	}
	weights := n.In[1:min(len(n.In), 3)]
	in := []*graph.Value{b.Reshape(x, rows, depth)}
	for _, w := range weights {
		if view.Extent(w)[:r-2].Len() > 1 {
			return nil
		}
		one := append(slices.Repeat(graph.Shape{1}, r-2), depth, cols)
		in = append(in, b.Reshape(view.Narrow(b, w, one), depth, cols))
	}
	for _, bias := range n.In[len(in):] {
		in = append(in, b.Reshape(bias, rows, cols))
	}
	return b.Reshape(b.With(n.Op, *n.Attrs, in...), m.Root.Shape...)
}

// summedMatMuls moves a sum over batch axes into the matmul's own sum, so
// that the gradient of a repeated operand never exists once for each repeat.
func summedMatMuls(m *match.Match) *graph.Value {
	x, y, summed := m.Value("x"), m.Value("y"), m.Root.Node.Axes
	r := x.Rank()
	if summed[len(summed)-1] >= r-2 {
		return nil
	}
	var kept []int
	var batch graph.Shape
	for axis := range r - 2 {
		if !slices.Contains(summed, axis) {
			kept, batch = append(kept, axis), append(batch, x.Shape[axis])
		}
	}
	depth := x.Len() / batch.Len() / x.Dim(-2)
	x = m.B.Reshape(m.B.Transpose(x, slices.Concat(kept, []int{r - 2}, summed, []int{r - 1})...), slices.Concat(batch, graph.Shape{x.Dim(-2), depth})...)
	y = m.B.Reshape(m.B.Transpose(y, slices.Concat(kept, summed, []int{r - 2, r - 1})...), slices.Concat(batch, graph.Shape{depth, y.Dim(-1)})...)
	copied := 0
	for _, v := range []*graph.Value{x, y} {
		if !flat(v, v.Shape...) {
			copied += v.Len()
		}
	}
	if copied > m.Value("matmul").Len() {
		return nil
	}
	return m.B.Reshape(m.B.Op(graph.MatMul, x, y), m.Root.Shape...)
}

// reduceRepeats drops from a reduction the axes of size 1, and from a sum those that only repeat.
func reduceRepeats(m *match.Match) *graph.Value {
	n := m.Root.Node
	x := n.In[0]
	shape := x.Shape
	if n.Op == graph.ReduceSum {
		shape = view.Extent(x)
	}
	axes := slices.DeleteFunc(slices.Clone(n.Axes), func(axis int) bool { return shape[axis] == 1 })
	if len(axes) == len(n.Axes) && shape.Len() == x.Len() {
		return nil
	}
	repeats := 1
	for _, axis := range n.Axes {
		repeats *= x.Shape[axis] / shape[axis]
	}
	reduced := m.B.Reduce(n.Op, view.Narrow(m.B, x, shape), axes...)
	if repeats > 1 {
		reduced = m.B.Scalar(graph.Mul, reduced, float64(repeats))
	}
	if len(axes) == 0 && n.Op == graph.ReduceSum { // no sum is -0
		reduced = m.B.Scalar(graph.Add, reduced, 0)
	}
	return m.B.Broadcast(reduced, m.Root.Shape)
}
