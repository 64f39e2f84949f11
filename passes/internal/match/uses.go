package match

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// ledger counts uses exactly while a graph is half rewritten. It spans the
// nodes of the old graph that are still to be copied and those of the new one.
// A node is live while one of its results is used, and only live nodes count
// as users, so what a rule builds and drops leaves no trace.
type ledger struct {
	states serial.Map[*graph.Node, state]
}

// state is what a sweep knows of a node.
type state struct {
	live    int // the uses of all its results
	results []usage
	first   [1]usage // holds results, unless there are several

	settled       bool // no rule changes it or its operands
	waiting       bool // for its operands to settle
	final         bool // this sweep has made it, and leaves it alone
	scored, known bool
}

type usage struct {
	count       int
	users       []*graph.Node  // includes some that have died since
	few         [2]*graph.Node // holds users, unless there are more
	replacement *graph.Value
}

func (u *usage) addUsers(nodes ...*graph.Node) {
	if u.users == nil {
		u.users = u.few[:0]
	}
	u.users = append(u.users, nodes...)
}

func (l *ledger) of(n *graph.Node) *state {
	s := l.states.At(n)
	if s.results == nil {
		if s.results = s.first[:]; len(n.Out) > 1 {
			s.results = make([]usage, len(n.Out))
		}
	}
	return s
}

func (l *ledger) use(v *graph.Value) *usage { return &l.of(v.Node).results[v.Index] }

// current follows replacements.
func (l *ledger) current(v *graph.Value) *graph.Value {
	for u := l.use(v); u.replacement != nil; u = l.use(v) {
		v = u.replacement
	}
	return v
}

// count adds n uses of v, or removes them if n is negative.
func (l *ledger) count(v *graph.Value, n int) {
	s := l.of(v.Node)
	before := s.live
	s.results[v.Index].count += n
	s.live += n
	switch { // before the loops, since a grad node has an operand and a result for every weight
	case before == 0 && n > 0:
		for _, operand := range v.Node.In {
			operand = l.current(operand)
			l.use(operand).addUsers(v.Node)
			l.count(operand, 1)
		}
	case before > 0 && before+n == 0:
		for _, operand := range v.Node.In {
			l.count(l.current(operand), -1)
		}
	}
}

// replace moves the uses of v to w, which must not depend on v.
func (l *ledger) replace(v, w *graph.Value) {
	from, to := l.use(v), l.use(w)
	l.count(w, from.count)
	l.count(v, -from.count)
	to.addUsers(from.users...)
	from.users, from.replacement = nil, w
}

// user returns a live node that uses v and is not among the given ones, or nil.
func (l *ledger) user(v *graph.Value, except []*graph.Node) *graph.Node {
	for _, n := range slices.Backward(l.use(v).users) {
		if l.of(n).live > 0 && !slices.Contains(except, n) {
			return n
		}
	}
	return nil
}
