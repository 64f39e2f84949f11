package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

var channelsLastOf = map[graph.Op]graph.Op{
	graph.Conv2D: graph.ConvNHWC, graph.Conv2DImageGrad: graph.ConvNHWCImageGrad, graph.Conv2DFilterGrad: graph.ConvNHWCFilterGrad,
}

var nhwc = []int{0, 2, 3, 1}

// split takes a tensor's positions as [images, channels, pixels]. Like a layout it does not mention the shape, so a reshape keeps it.
type split struct{ images, channels, pixels int }

// splitAt has the axes from first up to end for the channels.
func splitAt(s graph.Shape, first, end int) split {
	return split{s[:first].Len(), s[first:end].Len(), s[end:].Len()}
}

// channelAxis returns the axis of a shape that holds just the channels, or -1.
func (s split) channelAxis(shape graph.Shape) int {
	for axis := range shape {
		if splitAt(shape, axis, axis+1) == s {
			return axis
		}
	}
	return -1
}

// image is a tensor that is computed as [images, pixels, channels].
type image struct {
	split
	last *graph.Value // in any shape
}

// layouts computes with channels last whatever comes from a convolution, for as long as the ops keep the channels apart.
// Each such value is also there as a transposed view, which serves any other user and costs nothing if there is none.
type layouts struct {
	*graph.Builder
	images map[*graph.Value]image // by that view
}

func putChannelsLast(g *graph.Graph) (*graph.Graph, error) {
	l := &layouts{images: map[*graph.Value]image{}}
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		l.Builder = b
		return l.replace(n, in)
	})
}

func (l *layouts) replace(n *graph.Node, in []*graph.Value) []*graph.Value {
	if channelsLastOf[n.Op] != "" {
		return l.conv(n, in)
	}
	i := slices.IndexFunc(in, func(v *graph.Value) bool { return l.images[v].last != nil })
	if i < 0 {
		return nil
	}
	x := l.images[in[i]]
	switch axis := x.channelAxis(in[i].Shape); {
	case n.Op == graph.Reshape:
		return l.results(n, x.split, x.last)
	case n.Op.Class() == graph.Elementwise, n.Op == graph.FirstMax:
		shape := graph.Shape{x.images * x.pixels, x.channels}
		return l.results(n, x.split, l.Node(n.Op, *n.Attrs, lists.Map(in, func(v *graph.Value) *graph.Value { return l.last(v, x.split, shape) })...).Out...)
	case isReduction(n.Op), n.Op == graph.Moments:
		return l.reduction(n, x)
	case axis < 0:
	case n.Op == graph.Broadcast, n.Op == graph.Slice, n.Op == graph.Pad, n.Op == graph.Concat:
		return l.byAxes(n, in, axis)
	case n.Op == graph.Unfold && axis < in[0].Rank()-2, n.Op == graph.Transpose && n.Axes[axis] == axis && slices.IsSorted(n.Axes[:axis+1]):
		out, s := l.Copy(n, in).Out[0], splitAt(n.Out[0].Shape, axis, axis+1)
		return l.results(n, s, l.last(out, s, graph.Shape{out.Len()}))
	}
	return nil
}

// last returns v with its channels last, in the given shape.
func (l *layouts) last(v *graph.Value, s split, shape graph.Shape) *graph.Value {
	if x := l.images[v]; x.split == s {
		return l.Reshape(x.last, shape...)
	}
	if c, uniform := v.Uniform(); uniform {
		return l.Fill(graph.Type{DType: v.DType, Shape: shape}, c)
	}
	return l.Reshape(l.swapped(v, s.images, s.channels, s.pixels), shape...)
}

// swapped takes v as a batch of matrices, and transposes those.
func (l *layouts) swapped(v *graph.Value, batch, rows, cols int) *graph.Value {
	if rows == 1 || cols == 1 {
		return v
	}
	return l.Transpose(l.Reshape(v, batch, rows, cols))
}

// results returns those of n, given with their channels last.
func (l *layouts) results(n *graph.Node, s split, last ...*graph.Value) []*graph.Value {
	return lists.Map(last, func(v *graph.Value) *graph.Value {
		view := l.Reshape(l.swapped(v, s.images, s.pixels, s.channels), n.Out[0].Shape...)
		if s.channels > 1 && s.pixels > 1 {
			l.images[view] = image{s, v}
		}
		return view
	})
}

func (l *layouts) conv(n *graph.Node, in []*graph.Value) []*graph.Value {
	a := *n.Attrs
	if n.Op == graph.Conv2DImageGrad {
		a.Type.Shape = lists.Map(nhwc, a.Type.Dim)
	}
	in = lists.Map(in, func(v *graph.Value) *graph.Value { return l.last(v, splitAt(v.Shape, 1, 2), lists.Map(nhwc, v.Dim)) })
	return l.results(n, splitAt(n.Out[0].Shape, 1, 2), l.With(channelsLastOf[n.Op], a, in...))
}

// byAxes applies an op that treats each axis on its own.
func (l *layouts) byAxes(n *graph.Node, in []*graph.Value, axis int) []*graph.Value {
	moved := func(each []int) []int {
		if each == nil {
			return nil
		}
		return slices.Concat(each[:axis], each[axis+1:], each[axis:axis+1])
	}
	a := *n.Attrs
	a.Type.Shape, a.Start, a.Step = moved(a.Type.Shape), moved(a.Start), moved(a.Step)
	if n.Op == graph.Concat {
		a.Axes = []int{slices.Index(moved(lists.Iota(in[0].Rank())), a.Axes[0])}
	}
	in = lists.Map(in, func(v *graph.Value) *graph.Value { return l.last(v, splitAt(v.Shape, axis, axis+1), moved(v.Shape)) })
	return l.results(n, splitAt(n.Out[0].Shape, axis, axis+1), l.With(n.Op, a, in...))
}

// factors cuts the axes of a shape where s's images and channels end. It returns the factors, those of them that are parts of the
// given axes, and the range of the channels'. It fails where an axis does not divide there.
func (s split) factors(shape graph.Shape, axes []int) (factors graph.Shape, chosen []int, channels [2]int, ok bool) {
	ends := [2]int{s.images, s.images * s.channels}
	for axis, size := range shape {
		for size > 1 {
			part, before := size, factors.Len()
			for i, end := range slices.Backward(ends[:]) {
				if before < end {
					channels[i] = len(factors) + 1
				}
				if before < end && end < before*size {
					if part = end / before; end%before != 0 || size%part != 0 {
						return nil, nil, channels, false
					}
				}
			}
			if slices.Contains(axes, axis) {
				chosen = append(chosen, len(factors))
			}
			factors, size = append(factors, part), size/part
		}
	}
	return factors, chosen, channels, true
}

// reduction reduces images and pixels first, as the columns of a matrix, and then any channels.
func (l *layouts) reduction(n *graph.Node, x image) []*graph.Value {
	factors, axes, channels, ok := x.factors(n.In[0].Shape, n.Axes)
	if !ok || axes == nil {
		return nil
	}
	all := lists.Iota(len(factors))
	order := slices.Concat(all[:channels[0]], all[channels[1]:], all[channels[0]:channels[1]])
	last, kept := l.Reshape(x.last, lists.Map(order, func(axis int) int { return factors[axis] })...), slices.Clone(factors)
	var rows, cols []int // axes of last
	var across []int     // places in cols
	for i, axis := range order {
		reduced := slices.Contains(axes, axis)
		switch {
		case !reduced:
			cols = append(cols, i)
			continue
		case axis >= channels[0] && axis < channels[1]:
			across, cols = append(across, len(cols)), append(cols, i)
		default:
			rows = append(rows, i)
		}
		kept[axis] = 1
	}
	s, row := splitAt(kept, channels[0], channels[1]), graph.Shape(lists.Map(cols, last.Dim))
	matrix := l.Reshape(l.Transpose(last, slices.Concat(rows, cols)...), last.Len()/row.Len(), row.Len())
	switch {
	case n.Op == graph.Moments && across == nil:
		return l.results(n, s, l.Node(graph.Moments, graph.Attrs{Axes: []int{0}}, matrix).Out...)
	case n.Op == graph.Moments:
		return nil
	case matrix.Dim(0) <= maxUnrolled:
		last = unroll(l.Builder, n.Op, l.Transpose(matrix))
	default:
		last = l.Reduce(n.Op, matrix, 0)
	}
	return l.results(n, s, l.Reduce(n.Op, l.Reshape(last, row...), across...))
}
