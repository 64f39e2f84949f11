package lower

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// fusionNode computes one stored value, or runs one step that nothing merges with.
type fusionNode struct {
	node  *graph.Node
	reads []*expr       // its loads
	after []*fusionNode // must run before it, though it reads nothing of theirs
	lazy  bool          // best run just before the first piece that needs it

	// The scheduler sets these.
	readers []*fusionNode
	group   *fusionGroup

	work plan.Work // if set, the fields below are not

	value     *expr
	mode      plan.StoreKind
	at        access // by the position in the grid
	holds     access // by the position in the value, whose order the grid need not have
	compute   graph.DType
	len       int        // of the grid
	cols      int        // of the grid, if it matters
	product   *plan.GEMM // without its epilogue; value is then its First, with any descales
	reordered bool       // the grid has a product's order
	rounds    bool       // the store changes the value's type, so users must load it
	// transposes marks a copy of FP8 codes in another order. Only a pointwise loop stores those well.
	transposes bool
	prepares   bool // it runs only when the steady inputs that it reads have changed
}

// newPiece adds a piece that evaluates e at each position of v and stores it at h.
func (c *cutter) newPiece(v *graph.Value, e *expr, h home) *fusionNode {
	p := &fusionNode{node: c.node, value: e, reads: e.loads(), at: h.at, holds: h.at, after: h.after, len: v.Len(), compute: v.DType}
	if v.DType == graph.Bool {
		p.compute = graph.F32
	}
	c.pieces = append(c.pieces, p)
	return p
}

func (p *fusionNode) result() *expr { return load(&stored{at: p.holds, writers: []*fusionNode{p}}) }

// pointwise is newPiece for work that may visit the positions in any order.
func (c *cutter) pointwise(v *graph.Value, e *expr, h home) *fusionNode {
	return c.inOrder(orderOf(e, v.Len()), v, e, h)
}

// inOrder is newPiece on a grid in the given order, if every access allows that.
func (c *cutter) inOrder(o order, v *graph.Value, e *expr, h home) *fusionNode {
	moved, ok := e.moved(o.apply)
	at, fits := o.apply(h.at)
	if o.digits == nil || !ok || !fits {
		return c.newPiece(v, e, h)
	}
	p := c.newPiece(v, moved, home{at, h.after})
	p.holds, p.reordered = h.at, true
	return p
}

// order is a permutation of a grid's digits. The zero value changes nothing.
type order struct {
	digits, permuted graph.Shape
	along            []graph.Along
}

// orderOf returns the order in which a product computes what e reads of it, if e
// sees that through a transpose. In that order e can be the product's epilogue.
func orderOf(e *expr, n int) order {
	for _, l := range e.loads() {
		w := l.from.writers
		if len(w) != 1 || w[0].product == nil && !w[0].reordered || w[0].len != n || l.at.offset != w[0].at.offset {
			continue
		}
		o := byStride(l.at)
		if o.digits == nil {
			break
		}
		if at, ok := o.apply(l.at); ok && at.equal(w[0].at) {
			return o
		}
	}
	return order{}
}

// readingOrder is orderOf, or else the order in which the rows of e's first full load lie in memory.
func readingOrder(e *expr, n int) order {
	if o := orderOf(e, n); o.digits != nil {
		return o
	}
	loads := e.loads()
	i := slices.IndexFunc(loads, func(l *expr) bool { return n > 1 && l.at.distinct() == n })
	if i < 0 || loads[i].at.dims[len(loads[i].at.dims)-1].Stride != 1 {
		return order{}
	}
	return byStride(loads[i].at)
}

// byStride returns the order in which a runs through memory front to back.
func byStride(a access) order {
	var o order
	for i, d := range a.dims {
		o.digits, o.along = append(o.digits, d.Size), append(o.along, graph.Along{Axis: i, Step: 1})
	}
	outward := func(x, y graph.Along) int { return cmp.Compare(a.dims[y.Axis].Stride, a.dims[x.Axis].Stride) }
	if slices.IsSortedFunc(o.along, outward) {
		return order{}
	}
	slices.SortFunc(o.along, outward)
	for _, move := range o.along {
		o.permuted = append(o.permuted, o.digits[move.Axis])
	}
	return o
}

func (o order) apply(a access) (access, bool) {
	if o.digits == nil {
		return a, true
	}
	return a.walk(o.digits, o.permuted, make([]int, len(o.digits)), o.along)
}

// layout rearranges a new row-major buffer so that the order writes it front to back.
func (o order) layout(a access) access {
	if o.digits == nil {
		return a
	}
	strides := make([]int, len(o.digits))
	for i, stride := range o.permuted.Strides() {
		strides[o.along[i].Axis] = stride
	}
	return strided(a.buffer, o.digits, strides)
}
