package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// access maps the row-major position of each element of a value to its place in
// a buffer. It does not mention the value's shape, so a reshape leaves it as it is.
type access struct {
	buffer *plan.Buffer // nil where only the position matters
	offset int
	dims   layout.Layout
}

func dense(b *plan.Buffer, n int) access {
	return access{buffer: b, dims: layout.Layout{{Size: n, Stride: 1}}.Coalesce()}
}

// strided addresses a tensor with one stride for each axis.
func strided(b *plan.Buffer, shape graph.Shape, strides []int) access {
	dims := make(layout.Layout, len(shape))
	for i := range dims {
		dims[i] = layout.Mode{Size: shape[i], Stride: strides[i]}
	}
	return access{buffer: b, dims: dims.Coalesce()}
}

func (a access) equal(b access) bool {
	return a.buffer == b.buffer && a.offset == b.offset && slices.Equal(a.dims, b.dims)
}

// whole reports whether a is all of its buffer, in order.
func (a access) whole() bool { return a.equal(dense(a.buffer, a.buffer.Len)) }

// distinct is the number of elements that a reads, were no windows to overlap.
func (a access) distinct() int {
	n := 1
	for _, d := range a.dims {
		if d.Stride != 0 {
			n *= d.Size
		}
	}
	return n
}

// repeated reads each element of a on cols consecutive positions.
func (a access) repeated(cols int) access {
	a.dims = append(slices.Clone(a.dims), layout.Mode{Size: cols}).Coalesce()
	return a
}

// byAxis splits the digits among the axes of a shape, if none straddles two.
func (a access) byAxis(shape graph.Shape) ([]layout.Layout, bool) {
	axes, rest := make([]layout.Layout, len(shape)), a.dims
	for i, size := range slices.Backward(shape) {
		var ok bool
		if rest, axes[i], ok = rest.Split(size); !ok {
			return nil, false
		}
	}
	return axes, true
}

// view splits a into rows of cols elements.
func (a access) view(cols int) (plan.View, bool) {
	rows, inner, ok := a.dims.Split(cols)
	return plan.View{Buffer: a.buffer, Offset: a.offset, Rows: rows, Cols: inner}, ok
}

// walk returns the access of a view, of shape to, of the tensor of shape from that a addresses.
func (a access) walk(from, to graph.Shape, start []int, along []graph.Along) (access, bool) {
	axes, ok := a.byAxis(from)
	if !ok {
		return a, false
	}
	out := access{buffer: a.buffer, offset: a.offset}
	for axis, index := range start {
		out.offset += axes[axis].At(index)
	}
	movers := make([]int, len(from))
	for i, move := range along {
		digits := axes[move.Axis]
		stride, single := digits.Stride()
		switch {
		case to[i] == 1:
			continue
		case single || move.Step == 0:
			out.dims = append(out.dims, layout.Mode{Size: to[i], Stride: stride * move.Step})
		default: // several digits: only a run of whole values of the outermost is again an access
			inner := digits[1:].Len()
			if movers[move.Axis] > 0 || move.Step != 1 || start[move.Axis]%inner != 0 || to[i]%inner != 0 {
				return a, false
			}
			out.dims = append(append(out.dims, layout.Mode{Size: to[i] / inner, Stride: digits[0].Stride}), digits[1:]...)
		}
		movers[move.Axis]++
	}
	out.dims = out.dims.Coalesce()
	return out, true
}

// through returns the access of the result of the view n, given its operand's.
func (a access) through(n *graph.Node) (access, bool) {
	if n.Op == graph.Reshape {
		return a, true
	}
	start, along := n.Walk()
	return a.walk(n.In[0].Shape, n.Out[0].Shape, start, along)
}

// part returns the access of a slice of the tensor that a addresses. A nil step is 1 throughout.
func (a access) part(whole, part graph.Shape, start, step []int) (access, bool) {
	along := make([]graph.Along, len(whole))
	for i := range along {
		along[i] = graph.Along{Axis: i, Step: 1}
		if step != nil {
			along[i].Step = step[i]
		}
	}
	return a.walk(whole, part, start, along)
}

// before returns where the operand of the view n must be for its result to be at a.
func (a access) before(n *graph.Node) (access, bool) {
	if n.Op != graph.Transpose {
		return a, n.Op == graph.Reshape
	}
	along := make([]graph.Along, len(n.Axes))
	for i, axis := range n.Axes {
		along[axis] = graph.Along{Axis: i, Step: 1}
	}
	return a.walk(n.Out[0].Shape, n.In[0].Shape, make([]int, len(along)), along)
}
