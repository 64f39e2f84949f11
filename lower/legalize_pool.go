package lower

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

const (
	// A max pool with more taps than this is a reduction of its windows.
	maxTaps = 25
	// Every storage type holds the whole numbers up to this.
	maxLabel = 256
)

// pooler makes elementwise work of small max pools. Where there is a gradient, the forward pass keeps
// a label of each window's winning tap, and each pixel then gathers from the windows that name it.
type pooler struct{ trained map[pool]bool }

type pool struct {
	images *graph.Value
	graph.Stencil
}

func newPooler(g *graph.Graph) pooler {
	p := pooler{map[pool]bool{}}
	for _, n := range g.Nodes {
		if n.Op == graph.MaxPoolGrad {
			p.trained[pool{n.In[0], n.Stencil}] = true
		}
	}
	return p
}

func (p pooler) replace(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
	if n.Op != graph.MaxPool && n.Op != graph.MaxPoolGrad {
		return nil
	}
	w := windows{b, n.Stencil}
	switch {
	case w.Dilation != [2]int{1, 1} || w.Size[0]*w.Size[1] > maxTaps || w.span(0)*w.span(1) > maxLabel:
		return b.Decompose(n, in)
	case n.Op == graph.MaxPoolGrad:
		return []*graph.Value{w.route(w.firstMax(in[0]).Out[1], in[1], in[0].Shape)}
	case p.trained[pool{n.In[0], n.Stencil}]:
		return w.firstMax(in[0]).Out[:1]
	}
	taps := w.taps(in[0])
	for _, tap := range taps[1:] {
		taps[0] = b.Op(graph.Max, taps[0], tap)
	}
	return taps[:1]
}

// windows builds on the last two axes, which its methods number 0 and 1.
type windows struct {
	*graph.Builder
	graph.Stencil
}

// neighbours gives the first and last i for which window a+i covers any of the pixels from a·stride up to the next such.
func (w windows) neighbours(axis int) (first, last int) {
	stride, before := float64(w.Stride[axis]), float64(w.Before[axis])
	return int(math.Ceil((before + 1 - float64(w.Size[axis])) / stride)), int(math.Ceil(before / stride))
}

// span bounds the distance between any two positions, in a window or not, of those pixels within those windows.
func (w windows) span(axis int) int { return w.Size[axis] + 2*(w.Stride[axis]-1) }

// label names a position relative to a window's corner.
func (w windows) label(row, col int) int { return row*w.span(1) + col }

// extend returns x with at least the indices from `from` up to `to`, and the place in that of index 0.
func (w windows) extend(x *graph.Value, from, to [2]int, fill float64) (_ *graph.Value, origin [2]int) {
	lead, shape := x.Rank()-2, slices.Clone(x.Shape)
	for i := range 2 {
		origin[i] = max(-from[i], 0)
		shape[lead+i] = origin[i] + max(shape[lead+i], to[i])
	}
	if shape.Len() == x.Len() {
		return x, origin
	}
	return w.With(graph.Pad, graph.Attrs{
		Type: graph.Type{DType: x.DType, Shape: shape}, Value: fill,
		Start: append(make([]int, lead), origin[:]...), Step: slices.Repeat([]int{1}, x.Rank()),
	}, x), origin
}

func (w windows) slice(x *graph.Value, start, step, size [2]int) *graph.Value {
	for i := range 2 {
		x = w.Slice(x, x.Rank()-2+i, start[i], step[i], size[i])
	}
	return x
}

// taps lists, row by row, each position's element of every window.
func (w windows) taps(x *graph.Value) []*graph.Value {
	var from, to, count [2]int
	for i := range 2 {
		count[i] = (x.Dim(i-2)+w.Before[i]+w.After[i]-w.Size[i])/w.Stride[i] + 1
		from[i], to[i] = -w.Before[i], (count[i]-1)*w.Stride[i]+w.Size[i]-w.Before[i]
	}
	x, _ = w.extend(x, from, to, math.Inf(-1))
	var taps []*graph.Value
	for row := range w.Size[0] {
		for col := range w.Size[1] {
			taps = append(taps, w.slice(x, [2]int{row, col}, w.Stride, count))
		}
	}
	return taps
}

func (w windows) firstMax(x *graph.Value) *graph.Node {
	var labels []int
	for tap := range w.Size[0] * w.Size[1] {
		labels = append(labels, w.label(tap/w.Size[1], tap%w.Size[1]))
	}
	return w.Node(graph.FirstMax, graph.Attrs{Part: labels}, w.taps(x)...)
}

// route gives each window's dy to its winner, in images of the given shape. It works on
// cells of stride × stride pixels, all of which lie in the same few windows.
func (w windows) route(winners, dy *graph.Value, shape graph.Shape) *graph.Value {
	lead, size := shape[:len(shape)-2], [2]int(shape[len(shape)-2:])
	var first, last, cells, to [2]int
	for i := range 2 {
		first[i], last[i] = w.neighbours(i)
		cells[i] = (size[i] + w.Stride[i] - 1) / w.Stride[i]
		to[i] = cells[i] + last[i]
	}
	winners, origin := w.extend(winners, first, to, 0)
	dy, _ = w.extend(dy, first, to, 0)

	pixels := slices.Concat(lead, graph.Shape{cells[0], w.Stride[0], cells[1], w.Stride[1]})
	cell := graph.Type{DType: dy.DType, Shape: graph.Shape{w.Stride[0], 1, w.Stride[1]}}
	within := w.Broadcast(w.Op(graph.Add, w.Scalar(graph.Mul, w.Iota(cell, 0), float64(w.label(1, 0))), w.Iota(cell, 2)), pixels)
	var sum *graph.Value
	for i := first[0]; i <= last[0]; i++ {
		for j := first[1]; j <= last[1]; j++ {
			each := func(v *graph.Value) *graph.Value {
				v = w.slice(v, [2]int{origin[0] + i, origin[1] + j}, [2]int{1, 1}, cells)
				return w.Broadcast(w.Reshape(v, slices.Concat(lead, graph.Shape{cells[0], 1, cells[1], 1})...), pixels)
			}
			own := w.Scalar(graph.Add, within, float64(w.label(w.Before[0]-i*w.Stride[0], w.Before[1]-j*w.Stride[1])))
			// An Eq would have its operands, and all that they come from, kept in float32.
			term := w.Op(graph.Select, w.Op(graph.Sub, each(winners), own), w.Fill(own.Type, 0), each(dy))
			if sum != nil {
				term = w.Op(graph.Add, sum, term)
			}
			sum = term
		}
	}
	sum = w.Reshape(sum, slices.Concat(lead, graph.Shape{cells[0] * w.Stride[0], cells[1] * w.Stride[1]})...)
	return w.slice(sum, [2]int{}, [2]int{1, 1}, size)
}
