package recurrence

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// part is the place of a value, in any shape, among the operands of a Concat.
type part struct {
	concat *graph.Node
	index  int
}

// summer joins the terms of long sums. It reads their operands from the concatenations that hold them already.
type summer struct {
	*rewriter
	parts serial.Map[*graph.Value, []part]
	root  *graph.Value // the sum at hand
}

// JoinSums makes one matmul, over a joined K, of a sum of small ones; and likewise one scatter or one reduction.
func JoinSums(g *graph.Graph) (*graph.Graph, error) {
	s := &summer{rewriter: newRewriter(g)}
	for _, n := range g.Nodes {
		if n.Op == graph.Concat {
			for i, v := range n.In {
				if places := s.parts.At(unshaped(v)); len(*places) < maxUsers {
					*places = append(*places, part{n, i})
				}
			}
		}
	}
	return s.run(func(n *graph.Node) *graph.Value {
		if n.Op == graph.ReduceSum && s.private(n.In[0]) { // as for a bias that all steps repeat alike
			if terms := s.terms(n.In[0].Node); len(terms) >= MinSteps {
				s.root = n.In[0]
				return s.reduce(terms, n.Axes, n.Out[0].Shape)
			}
		}
		terms := s.terms(n)
		if len(terms) < MinSteps {
			return nil
		}
		slices.Reverse(terms) // a backward pass meets the last step first
		return s.regrouped(lists.GroupBy(terms, s.kindOf), func(terms []*graph.Value) *graph.Value {
			s.root = n.Out[0]
			return s.join(terms)
		})
	})
}

// kindOf is the same for terms that may be joined.
func (s *summer) kindOf(term *graph.Value) string {
	if n := s.joinable(term); n != nil {
		return fmt.Sprint(n.Op, n.Axes, n.Out[0].Type, lists.Map(n.In, func(v *graph.Value) graph.Type { return v.Type }))
	}
	return ""
}

// joinable returns the matmul, scatter or sum that gives term and nothing else, or nil.
func (s *summer) joinable(term *graph.Value) *graph.Node {
	for s.private(term) && term.Node.Op == graph.Reshape {
		term = term.Node.In[0]
	}
	switch n := term.Node; {
	case !s.private(term):
	case n.Op == graph.MatMul && term.Rank() == 2 && IsSmall(n.In[0].Dim(1), term.Dim(0), term.Dim(1)),
		n.Op == graph.Scatter && n.Axes[0] == 0, n.Op == graph.ReduceSum:
		return n
	}
	return nil
}

func (s *summer) join(terms []*graph.Value) *graph.Value {
	shape := terms[0].Shape
	if s.joinable(terms[0]) == nil {
		return s.reduce(terms, nil, shape)
	}
	nodes := lists.Map(terms, s.joinable)
	defer s.named(nodes...)()
	switch first := nodes[0]; first.Op {
	case graph.ReduceSum:
		return s.reduce(operandsOf(nodes, 0), first.Axes, shape)
	case graph.Scatter:
		s.sort(nodes)
		rows, indices := s.stacks(operandsOf(nodes, 0), operandsOf(nodes, 1))
		return s.Reshape(s.With(graph.Scatter, *first.Attrs, merged(s.Builder, rows), merged(s.Builder, indices)), shape...)
	}
	s.sort(nodes)
	lefts, leftsTransposed := untransposed(operandsOf(nodes, 0))
	rights, rightsTransposed := untransposed(operandsOf(nodes, 1))
	x, y := s.stacks(lefts, rights)
	if !leftsTransposed {
		x = s.Transpose(x)
	}
	if rightsTransposed {
		y = s.Transpose(y)
	}
	return s.Reshape(s.Op(graph.MatMul, s.Transpose(merged(s.Builder, x)), merged(s.Builder, y)), shape...)
}

// untransposed returns what the matrices are transposes of, if they all are.
func untransposed(matrices []*graph.Value) (_ []*graph.Value, transposed bool) {
	if slices.ContainsFunc(matrices, func(v *graph.Value) bool { return v.Node.Op != graph.Transpose || v.Node.Axes[0] == 0 }) {
		return matrices, false
	}
	return operandsOf(nodesOf(matrices), 0), true
}

// reduce sums values that lie side by side already over the given axes, and over all of them. It returns nil for any others.
func (s *summer) reduce(values []*graph.Value, axes []int, shape graph.Shape) *graph.Value {
	values = slices.Clone(values)
	slices.SortStableFunc(values, func(v, w *graph.Value) int { return cmp.Compare(s.position(v), s.position(w)) })
	build := s.find(values)
	if build == nil {
		return nil
	}
	all := append(lists.Map(axes, func(axis int) int { return axis + 1 }), 0)
	return s.Reshape(s.Reduce(graph.ReduceSum, build(), all...), shape...)
}

// sort puts nodes in the order in which one of their operands lies in a concatenation.
func (s *summer) sort(nodes []*graph.Node) {
	for _, i := range []int{1, 0} {
		operand := func(n *graph.Node) *graph.Value {
			v, _ := untransposed(n.In[i : i+1])
			return v[0]
		}
		sorted := slices.SortedStableFunc(slices.Values(nodes), func(n, m *graph.Node) int {
			return cmp.Compare(s.position(operand(n)), s.position(operand(m)))
		})
		if s.find(lists.Map(sorted, operand)) != nil {
			copy(nodes, sorted)
			return
		}
	}
}

// position is v's place in a stack that holds it, directly or as part of an entry.
func (s *summer) position(v *graph.Value) int {
	for range 2 {
		places := s.parts.Get(unshaped(v))
		if i := slices.IndexFunc(places, part.inStack); i >= 0 {
			return places[i].index
		}
		if len(places) > 0 {
			v = places[0].concat.Out[0]
		}
	}
	return 0
}

// inStack reports whether p's concatenation may have an operand from each step, one after another in memory.
func (p part) inStack() bool {
	n := p.concat
	return n.Out[0].Shape[:n.Axes[0]].Len() == 1 && len(n.In) >= MinSteps
}

// stacks stacks two lists of values. It looks for both before it builds either, since that may start on another sum.
func (s *summer) stacks(first, second []*graph.Value) (x, y *graph.Value) {
	plan := func(values []*graph.Value) func() *graph.Value {
		if build := s.find(values); build != nil {
			return build
		}
		return func() *graph.Value { return s.concat(lists.Map(values, s.image), values[0].Shape) }
	}
	buildX, buildY := plan(first), plan(second)
	return buildX(), buildY()
}

// find returns what builds the stack of values, which have one type, as a view of a concatenation. It returns nil if there is none.
func (s *summer) find(values []*graph.Value) func() *graph.Value {
	first, shape := values[0], stacked(len(values), values[0].Shape)
	for _, p := range s.parts.Get(unshaped(first)) {
		n, axis := p.concat, p.concat.Axes[0]
		start := 0
		for _, v := range n.In[:p.index] {
			start += v.Dim(axis)
		}
		size := n.In[p.index].Dim(axis)
		run := n.In[p.index:min(p.index+len(values), len(n.In))]
		if p.inStack() && slices.EqualFunc(run, values, func(v, w *graph.Value) bool { return unshaped(v) == unshaped(w) }) && s.precedes(n.Out[0], len(values)) {
			return func() *graph.Value {
				return s.Reshape(s.Slice(s.image(n.Out[0]), axis, start, 1, len(values)*size), shape...)
			}
		}
		if wholes := s.wholesOf(values, p); wholes != nil {
			if build := s.find(wholes); build != nil {
				return func() *graph.Value { return s.Reshape(s.Slice(build(), axis+1, start, 1, size), shape...) }
			}
		}
	}
	return nil
}

// wholesOf returns distinct concatenations that hold the values as p's holds the first, or nil.
func (s *summer) wholesOf(values []*graph.Value, p part) []*graph.Value {
	wholes := make([]*graph.Value, len(values))
	for i, v := range values {
		places := s.parts.Get(unshaped(v))
		k := slices.IndexFunc(places, func(q part) bool {
			return q.index == p.index && (q.concat == p.concat) == (i == 0) && alike(p.concat, q.concat)
		})
		if k < 0 {
			return nil
		}
		wholes[i] = places[k].concat.Out[0]
	}
	return wholes
}

// precedes reports whether v, which holds so many steps' values, can be computed before the sum at hand: what it needs is
// older than that, but for a few values for each step. Those are no long sums, which might be waiting for this one in turn.
func (s *summer) precedes(v *graph.Value, steps int) bool {
	const perStep = 256
	seen := map[*graph.Value]bool{}
	var waits func(v *graph.Value) bool
	waits = func(v *graph.Value) bool {
		if older(v, s.root) < 0 || seen[v] {
			return false
		}
		seen[v] = true
		return len(seen) > perStep*steps || len(s.terms(v.Node)) >= MinSteps || slices.ContainsFunc(v.Node.In, waits)
	}
	return !waits(v)
}
