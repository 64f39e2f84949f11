package lower

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

const (
	// A max pool with more taps than this is a reduction of its windows.
	maxTaps = 25
	// Every storage type holds the whole numbers up to this.
	maxLabel = 256
)

// pooler makes elementwise work of small max pools. Where there is a gradient, the forward pass keeps
// a label of each window's winning tap, and each pixel then gathers from the windows that name it.
type pooler struct {
	trained      map[pool]bool
	channelsLast bool
}

type pool struct {
	images *graph.Value
	graph.Stencil
}

func newPooler(g *graph.Graph, channelsLast bool) pooler {
	p := pooler{map[pool]bool{}, channelsLast}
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
		return []*graph.Value{w.route(w.firstMax(in[0]).Out[1], in[1], in[0].Shape, p.channelsLast)}
	case p.trained[pool{n.In[0], n.Stencil}]:
		return w.firstMax(in[0]).Out[:1]
	case !p.channelsLast: // this stores the operand, which is faster to compute in long rows than tap by tap in short ones
		return b.Decompose(n, in)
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

// cells cuts images into cells of stride × stride pixels, all of which lie in the same few windows.
type cells struct {
	windows
	lead                graph.Shape
	count               [2]int // of the cells that any window reaches
	first, last, origin [2]int // see neighbours and extend
	winners, dy         *graph.Value
}

// route gives each window's dy to its winner, in images of the given shape.
func (w windows) route(winners, dy *graph.Value, shape graph.Shape, channelsLast bool) *graph.Value {
	c, size := cells{windows: w, lead: shape[:len(shape)-2]}, [2]int(shape[len(shape)-2:])
	var to [2]int
	for i := range 2 {
		c.first[i], c.last[i] = w.neighbours(i)
		c.count[i] = max(min((size[i]+w.Stride[i]-1)/w.Stride[i], dy.Dim(i-2)-c.first[i]), 1)
		to[i] = c.count[i] + c.last[i]
	}
	c.winners, c.origin = w.extend(winners, c.first, to, 0)
	c.dy, _ = w.extend(dy, c.first, to, 0)
	gather := c.byPosition
	if channelsLast || c.first == c.last {
		gather = c.atOnce
	}
	dx, _ := w.extend(w.Reshape(gather(), slices.Concat(c.lead, graph.Shape{c.count[0] * w.Stride[0], c.count[1] * w.Stride[1]})...), [2]int{}, size, 0)
	return w.slice(dx, [2]int{}, [2]int{1, 1}, size)
}

// shape is that of so many pixels of each cell.
func (c cells) shape(pixels [2]int) graph.Shape {
	return slices.Concat(c.lead, graph.Shape{c.count[0], pixels[0], c.count[1], pixels[1]})
}

// sum adds up what pixels win in the windows around their cells. label takes the position of
// a cell's corner in a window, and gives the labels of the pixels there, or nil if they lie outside.
func (c cells) sum(shape graph.Shape, label func(row, col int) *graph.Value) *graph.Value {
	zero := c.Fill(graph.Type{DType: c.dy.DType, Shape: shape}, 0)
	sum := zero
	for i := c.first[0]; i <= c.last[0]; i++ {
		for j := c.first[1]; j <= c.last[1]; j++ {
			own := label(c.Before[0]-i*c.Stride[0], c.Before[1]-j*c.Stride[1])
			if own == nil {
				continue
			}
			each := func(v *graph.Value) *graph.Value {
				v = c.slice(v, [2]int{c.origin[0] + i, c.origin[1] + j}, [2]int{1, 1}, c.count)
				return c.Broadcast(c.Reshape(v, c.shape([2]int{1, 1})...), shape)
			}
			// An Eq would have its operands, and all that they come from, kept in float32.
			term := c.Op(graph.Select, c.Op(graph.Sub, each(c.winners), own), zero, each(c.dy))
			if sum != zero {
				term = c.Op(graph.Add, sum, term)
			}
			sum = term
		}
	}
	return sum
}

// atOnce is one expression for all pixels, which its users need not store.
func (c cells) atOnce() *graph.Value {
	shape, cell := c.shape(c.Stride), graph.Type{DType: c.dy.DType, Shape: graph.Shape{c.Stride[0], 1, c.Stride[1]}}
	within := c.Broadcast(c.Op(graph.Add, c.Scalar(graph.Mul, c.Iota(cell, 0), float64(c.label(1, 0))), c.Iota(cell, 2)), shape)
	return c.sum(shape, func(row, col int) *graph.Value { return c.Scalar(graph.Add, within, float64(c.label(row, col))) })
}

// byPosition has an expression for each position in a cell, so that no load repeats along the rows of an image.
func (c cells) byPosition() *graph.Value {
	t, rows := graph.Type{DType: c.dy.DType, Shape: c.shape([2]int{1, 1})}, make([]*graph.Value, c.Stride[0])
	for p := range rows {
		rows[p] = c.Concat(t.Rank()-1, lists.Tabulate(c.Stride[1], func(q int) *graph.Value {
			return c.sum(t.Shape, func(row, col int) *graph.Value {
				if row, col = row+p, col+q; min(row, col) < 0 || row >= c.Size[0] || col >= c.Size[1] {
					return nil
				}
				return c.Fill(t, float64(c.label(row, col)))
			})
		})...)
	}
	return c.Concat(t.Rank()-3, rows...)
}
