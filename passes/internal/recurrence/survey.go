package recurrence

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// maxSeries keeps the work for each node constant. Any further series stay as they are.
const maxSeries = 256

// set holds the numbers of some series.
type set [maxSeries / 64]uint64

func (s set) has(i int) bool { return s[i/64]>>(i%64)&1 != 0 }
func (s *set) add(i int)     { s[i/64] |= 1 << (i % 64) }

func (s *set) include(other set) {
	for i, word := range other {
		s[i] |= word
	}
}

// series is the matmuls that have the same weights on the same side, or the gathers from one table.
type series struct {
	number int
	side   int // the operand that all share
	steps  []*graph.Node
	needs  set  // the series that any step depends on
	direct bool // a step reads another's result through no other product
}

// recurs reports whether a step depends on another.
func (s *series) recurs() bool { return s.needs.has(s.number) }

func (s *series) multiplies() bool      { return s.steps[0].Op == graph.MatMul }
func (s *series) weights() *graph.Value { return s.steps[0].In[s.side] }

// operands lists what the steps do not share.
func (s *series) operands() []*graph.Value {
	return lists.Map(s.steps, func(n *graph.Node) *graph.Value { return n.In[1-s.side] })
}

// fact is what is known of a node.
type fact struct {
	series *series
	needs  set  // the series that it depends on, or is a step of
	latest set  // those of them that reach it through no other product
	mixed  bool // it depends on a matmul, and so is no weight
	feeds  bool // a step of a recurrence depends on it
	// trained has a bit for each backward pass that reaches it. Nodes are merged only if those are
	// the same, or the zeros that stood for a missing gradient could meet an infinity or a NaN.
	trained uint64
}

// loops is a graph with its series.
type loops struct {
	g      *graph.Graph
	series []*series
	facts  serial.Map[*graph.Node, fact]
}

func (l *loops) of(v *graph.Value) *fact { return l.facts.At(v.Node) }

// early reports whether v depends on no series.
func (l *loops) early(v *graph.Value) bool { return l.of(v).needs == set{} }

func survey(g *graph.Graph) *loops {
	l := &loops{g: g}
	if !l.traceGradients() {
		return l
	}
	if l.findSeries(); len(l.series) == 0 {
		return l
	}
	for _, n := range g.Nodes {
		f := l.facts.At(n)
		for _, v := range n.In {
			f.needs.include(l.of(v).needs)
			f.latest.include(l.of(v).latest)
		}
		reached := f.latest
		if n.Op.Has(graph.Multiplies) {
			f.latest = set{}
		}
		if s := f.series; s != nil {
			s.needs.include(f.needs)
			s.direct = s.direct || reached.has(s.number)
			f.needs.add(s.number)
			f.latest.add(s.number)
		}
	}
	for _, n := range slices.Backward(g.Nodes) {
		if f := l.facts.At(n); f.feeds || f.series != nil && f.series.recurs() {
			for _, v := range n.In {
				l.of(v).feeds = true
			}
		}
	}
	return l
}

// traceGradients sets each node's trained, and reports whether that has bits enough.
func (l *loops) traceGradients() bool {
	bit := uint64(1)
	for _, n := range slices.Backward(l.g.Nodes) {
		if n.Op == graph.Grad {
			if bit == 0 {
				return false
			}
			for _, y := range n.In[:n.Count] {
				l.of(y).trained |= bit
			}
			bit <<= 1
		}
		for i, v := range n.In {
			if trained := l.facts.At(n).trained; trained != 0 && n.PassesGradient(i) {
				l.of(v).trained |= trained
			}
		}
	}
	return true
}

// shared is a value as one operand of an op.
type shared struct {
	op      graph.Op
	value   *graph.Value
	side    int
	axis    int // of a gather
	other   int // the length of the other operand
	trained uint64
}

func (l *loops) findSeries() {
	var products []*graph.Node
	uses := map[shared]int{}
	for _, n := range l.g.Nodes {
		l.facts.At(n).mixed = n.Op.Has(graph.Multiplies) || slices.ContainsFunc(n.In, func(v *graph.Value) bool { return l.of(v).mixed })
		if n.Op == graph.MatMul || n.Op == graph.Gather {
			products = append(products, n)
			for _, s := range l.sharable(n) {
				uses[s]++
			}
		}
	}
	// One step's input may meet the weights of several gates, but those meet more steps.
	chosen := func(n *graph.Node) (best shared) {
		for _, s := range l.sharable(n) {
			if uses[s] > uses[best] {
				best = s
			}
		}
		return best
	}
	groups := slices.DeleteFunc(lists.GroupBy(products, chosen), func(steps []*graph.Node) bool {
		return len(steps) < MinSteps || chosen(steps[0]).value == nil
	})
	slices.SortStableFunc(groups, func(a, b []*graph.Node) int { return cmp.Compare(min(len(b), maxSeries), min(len(a), maxSeries)) })
	for i, steps := range groups[:min(len(groups), maxSeries)] {
		s := &series{number: i, side: chosen(steps[0]).side, steps: steps}
		l.series = append(l.series, s)
		for _, n := range steps {
			l.facts.At(n).series = s
		}
	}
}

// sharable lists the operands of a matmul or a gather that may be its weights, the likelier first.
func (l *loops) sharable(n *graph.Node) (found []shared) {
	if n.Op == graph.Gather {
		if table := n.In[0]; !l.of(table).mixed && table.DType.IsFloat() {
			found = append(found, shared{n.Op, table, 0, n.Axes[0], n.In[1].Len(), l.facts.At(n).trained})
		}
		return found
	}
	for _, side := range []int{1, 0} {
		w, x := n.In[side], n.In[1-side]
		if w.Rank() == 2 && !l.of(w).mixed && IsSmall(x.Dim(1-side), w.Dim(0), w.Dim(1)) {
			found = append(found, shared{op: n.Op, value: w, side: side, other: x.Len(), trained: l.facts.At(n).trained})
		}
	}
	return found
}

// longest describes the longest recurrence. Beside attention only a direct one
// counts: a transformer whose layers or tokens share weights has kernels of its own.
func (l *loops) longest() (found Found) {
	attends := len(l.series) > 0 && slices.ContainsFunc(l.g.Nodes, func(n *graph.Node) bool { return n.Op.Has(graph.Attends) })
	for _, s := range l.series {
		if s.multiplies() && s.recurs() && (s.direct || !attends) && len(s.steps) > found.Steps {
			found = Found{len(s.steps), s.steps[len(s.steps)-1].Names}
		}
	}
	return found
}

// independent lists the series that can each become one node, with no cycle among those.
func (l *loops) independent() []*series {
	free := slices.DeleteFunc(slices.Clone(l.series), (*series).recurs)
	reach := lists.Map(free, func(s *series) set { return s.needs })
	for k, through := range free {
		for i := range free {
			if reach[i].has(through.number) {
				reach[i].include(reach[k])
			}
		}
	}
	var found []*series
	for i, s := range free {
		if !reach[i].has(s.number) {
			found = append(found, s)
		}
	}
	return found
}
