package lower

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// A pooling window of at most this many taps is cheaper as a chain of elementwise ops.
	maxUnrolled = 9
	// Fewer than fewRows rows, each longer than longRow, would leave most of a
	// device idle, so they are reduced in two stages, first in parts of partMin
	// to partMax elements.
	fewRows, longRow = 64, 1 << 15
	partMin, partMax = 128, 1 << 13
)

// legalize leaves only ops that a step can run: attention, AbsMax of a whole tensor, the canonical
// Dequantize, losses that have a kernel, sums in place, what legalizeImages leaves, primitives, and reductions of a matrix's rows or sums of its columns.
func legalize(g *graph.Graph, opts plan.Options) (*graph.Graph, error) {
	g, legal, err := legalizeImages(g, opts, func(n *graph.Node) bool {
		return n.Op == graph.AbsMax && len(n.Axes) == 0 || n.Op.Has(graph.Attends) && !n.WideAttention() || n.CanonicalDequantize() ||
			isLoss(n) && n.Op != graph.CrossEntropyAndGrad && hasLossKernel(n, opts.Target)
	})
	if err == nil {
		g, err = graph.Expand(g, legal)
	}
	if err == nil {
		g, err = cutLogits(g, opts)
	}
	if err == nil {
		g, err = pairLosses(g)
	}
	if err == nil {
		g, err = sumInPlace(g)
	}
	if err != nil {
		return nil, err
	}
	apart := columnSlices(g, opts)
	keepsNaN := func(n *graph.Node) bool { return n.Op == graph.AllReduce && n.Comm.Max && n.In[0].DType.IsFloat() }
	if !slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return isReduction(n.Op) || keepsNaN(n) || apart[n] || mayDivideByZero(n) }) {
		return g, nil
	}
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		switch {
		case isReduction(n.Op):
			return []*graph.Value{b.Reshape(reduce(b, n.Op, in[0], n.Axes), n.Out[0].Shape...)}
		case keepsNaN(n):
			return []*graph.Value{maxKeepingNaN(b, n, in[0])}
		case mayDivideByZero(n):
			return []*graph.Value{checkedDivision(b, n.Op, in[0], in[1])}
		case apart[n]:
			return []*graph.Value{columns(b, in[0], n.Start[1], n.Type.Dim(1))}
		}
		return nil
	})
}

func mayDivideByZero(n *graph.Node) bool {
	if n.Op != graph.Div && n.Op != graph.Pow || !n.Out[0].DType.IsInt() {
		return false
	}
	y, constant := n.In[1].Uniform()
	return !constant || n.Op == graph.Div && y == 0 || n.Op == graph.Pow && y < 0
}

// checkedDivision is an integer Div or Pow that fails the run where it divides by 0. Loops cannot
// fail, so it adds a 0 that it looks up in a table of one, at an index that is 1 in that case.
func checkedDivision(b *graph.Builder, op graph.Op, x, y *graph.Value) *graph.Value {
	bad := b.Scalar(graph.Eq, y, 0)
	if op == graph.Pow {
		bad = b.Op(graph.Mul, b.Scalar(graph.Eq, x, 0), b.Scalar(graph.Lt, y, 0))
	}
	index := b.Convert(reduce(b, graph.ReduceMax, b.Reshape(bad, bad.Len()), []int{0}), graph.I64)
	zero := b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, b.Fill(graph.Type{DType: x.DType, Shape: graph.Shape{1}}, 0), b.Reshape(index, 1))
	zero.Node.Origin = graph.Div
	return b.Op(graph.Add, b.Op(op, x, y), b.Broadcast(b.Reshape(zero), x.Shape))
}

// maxKeepingNaN is an all-reduce by max that gives NaN where any rank has one.
// NCCL's own drops them, so a flag travels beside each element.
func maxKeepingNaN(b *graph.Builder, n *graph.Node, x *graph.Value) *graph.Value {
	flat := b.Reshape(x, 1, x.Len())
	both := b.With(n.Op, *n.Attrs, b.Concat(0, flat, b.Op(graph.Ne, flat, flat)))
	largest, flags := b.Slice(both, 0, 0, 1, 1), b.Slice(both, 0, 1, 1, 1)
	return b.Reshape(b.Op(graph.Select, flags, b.Fill(flat.Type, math.NaN()), largest), x.Shape...)
}

// isElementwise reports whether a node of a legal graph computes each element from its operands' at that position.
func isElementwise(n *graph.Node) bool {
	return n.Op.Class() == graph.Elementwise || n.Op == graph.Dequantize
}

func isReduction(op graph.Op) bool { return op == graph.ReduceSum || op == graph.ReduceMax }

// reduce returns the elements of a reduction, in any shape.
func reduce(b *graph.Builder, op graph.Op, x *graph.Value, axes []int) *graph.Value {
	// Merge neighbouring axes of one kind, so that kept and reduced runs alternate.
	var runs graph.Shape
	var kept, reduced []int
	extent := 1
	for axis, size := range x.Shape {
		kind := &kept
		if slices.Contains(axes, axis) {
			kind, extent = &reduced, extent*size
		}
		switch {
		case size == 1:
		case len(runs) > 0 && slices.Contains(*kind, len(runs)-1):
			runs[len(runs)-1] *= size
		default:
			*kind, runs = append(*kind, len(runs)), append(runs, size)
		}
	}
	if extent == 1 {
		return unroll(b, op, b.Reshape(x, x.Len(), 1))
	}
	natural, last := x.Dim(-1), len(runs)-1
	x = b.Reshape(x, runs...)
	rows := b.Reshape(b.Transpose(x, slices.Concat(kept, reduced)...), x.Len()/extent, extent)
	switch {
	case len(axes) > 1 && extent <= maxUnrolled:
		return unroll(b, op, rows)
	case len(reduced) > 1 && slices.Contains(reduced, last):
		inner := reduce(b, op, x, []int{last})
		return reduce(b, op, b.Reshape(inner, runs[:last]...), reduced[:len(reduced)-1])
	case op == graph.ReduceSum && last == 1 && reduced[0] == 0:
		return b.Reduce(op, x, 0)
	}
	if part := partSize(extent, natural); rows.Dim(0) < fewRows && extent > longRow && part > 0 {
		parts := b.Reduce(op, b.Reshape(rows, rows.Len()/part, part), 1)
		return reduce(b, op, b.Reshape(parts, rows.Dim(0), extent/part), []int{1})
	}
	return b.Reduce(op, rows, 1)
}

// partSize returns a divisor of extent to reduce by first, or 0. The operand's
// own row length comes first, since it lets the loop merge with its neighbours.
func partSize(extent, natural int) int {
	if natural >= partMin && natural <= partMax && extent%natural == 0 {
		return natural
	}
	for part := partMax; part >= partMin; part-- {
		if extent%part == 0 {
			return part
		}
	}
	return 0
}

func unroll(b *graph.Builder, op graph.Op, rows *graph.Value) *graph.Value {
	combine, result := graph.Max, b.Slice(rows, 1, 0, 1, 1)
	if op == graph.ReduceSum { // no sum is -0
		combine, result = graph.Add, b.Scalar(graph.Add, result, 0)
	}
	for col := 1; col < rows.Dim(1); col++ {
		result = b.Op(combine, result, b.Slice(rows, 1, col, 1, 1))
	}
	return result
}
