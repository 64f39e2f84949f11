package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// fusionNode computes one stored value, or runs one step that nothing merges with.
type fusionNode struct {
	source *graph.Node
	reads  []*expr       // its loads
	after  []*fusionNode // must run before it, though it reads nothing of theirs
	lazy   bool          // best run just before the first fusion node that needs it

	// The fuser sets these.
	readers  []*fusionNode
	group    *fusionGroup
	declined []plan.Refusal // of the groups that it has headed

	work plan.Work // if set, the fields below are not

	value     *expr
	store     plan.StoreKind
	at        memref // by the position in the grid
	holds     memref // by the position in the value, whose order the grid need not have
	compute   graph.DType
	len       int        // of the grid
	cols      int        // of the grid, if it matters
	gemm      *plan.GEMM // without its epilogue; value is then its Accumulator, with any descales
	conv      *plan.Conv // if the GEMM is its implicit one
	reordered bool       // the grid has a GEMM's order
	converts  bool       // the store changes the value's type, so users must load it
	// transposes marks a copy of FP8 codes in another order. Only a pointwise loop stores those well.
	transposes bool
	aligns     bool // it copies an operand of a GEMM into aligned rows
	prepares   bool // it runs only when the run-invariant inputs that it reads have changed
}

// newNode adds a fusion node that evaluates e at each position of v and stores it at dst.
func (c *cutter) newNode(v *graph.Value, e *expr, dst destination) *fusionNode {
	p := &fusionNode{source: c.node, value: e, reads: e.loads(), at: dst.at, holds: dst.at, after: dst.after, len: v.Len(), compute: v.DType}
	if v.DType == graph.Bool {
		p.compute = graph.F32
	}
	c.nodes = append(c.nodes, p)
	return p
}

func (p *fusionNode) result() *expr { return load(&stored{at: p.holds, writers: []*fusionNode{p}}) }

// pointwise is newNode for work that may visit the positions in any order.
func (c *cutter) pointwise(v *graph.Value, e *expr, dst destination) *fusionNode {
	return c.inOrder(orderOf(e, v.Len()), v, e, dst)
}

// inOrder is newNode on a grid whose positions are transposed as order says, if every memref allows that.
func (c *cutter) inOrder(order layout.Walk, v *graph.Value, e *expr, dst destination) *fusionNode {
	if order.Identity() {
		return c.newNode(v, e, dst)
	}
	moved, ok := e.compose(order)
	at, fits := dst.at.compose(order)
	if !ok || !fits {
		return c.newNode(v, e, dst)
	}
	p := c.newNode(v, moved, destination{at, dst.after})
	p.holds, p.reordered = dst.at, true
	return p
}

// orderOf returns the order in which a GEMM computes what e reads of it, if e
// sees that through a transpose. In that order e can be the GEMM's epilogue.
func orderOf(e *expr, n int) layout.Walk {
	for _, l := range e.loads() {
		w := l.from.writers
		if len(w) != 1 || w[0].gemm == nil && !w[0].reordered || w[0].len != n || l.at.Offset != w[0].at.Offset {
			continue
		}
		o := l.at.Modes.ByStride()
		if o.Identity() {
			break
		}
		if at, ok := l.at.compose(o); ok && at.equal(w[0].at) {
			return o
		}
	}
	return layout.Walk{}
}

// readingOrder is orderOf, or else the order in which the rows of e's first full load lie in memory.
func readingOrder(e *expr, n int) layout.Walk {
	if o := orderOf(e, n); !o.Identity() {
		return o
	}
	loads := e.loads()
	i := slices.IndexFunc(loads, func(l *expr) bool { return n > 1 && l.at.Modes.Distinct() == n })
	if i < 0 || loads[i].at.Modes.Inner().Stride != 1 {
		return layout.Walk{}
	}
	return loads[i].at.Modes.ByStride()
}

// denseInOrder lays v out in a new buffer, which a grid in the given order writes front to back.
func (c *cutter) denseInOrder(order layout.Walk, v *graph.Value, d graph.DType) destination {
	dst := c.fresh(v, d)
	dst.at, _ = dst.at.compose(order.Inverse())
	return dst
}

// swapOf returns d if a reads p's GEMM with each column exchanged as for a plan.Instr's Swap of d, and otherwise 0.
func (p *fusionNode) swapOf(a memref) int {
	d := a.Offset - p.at.Offset
	if p.gemm == nil || p.conv != nil || d <= 0 || p.cols%(2*d) != 0 {
		return 0
	}
	outer, _, ok := p.at.Modes.Split(2 * d) // a GEMM's rows are contiguous
	swapped := layout.Join(a.Offset, outer, layout.Of(2, -d), layout.Dense(d))
	if !ok || !a.equal(memref{p.at.buffer, swapped}) {
		return 0
	}
	return d
}
