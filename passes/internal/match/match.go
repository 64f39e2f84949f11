// Package match is the pattern engine. A Rule is data: a pattern and a function
// that builds the replacement or declines. Sweep applies a set of rules to a
// graph, and takes care of operand order, values that escape a pattern, cycles,
// common subexpressions and dead code.
package match

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
)

// Rule replaces one value by another that is mathematically equal.
type Rule struct {
	Name  string // several rules may share one, and are then turned off together
	Match Pattern
	// Rewrite returns the replacement of m.Root, or nil. It may add nodes to
	// m.B either way: those that nothing uses disappear.
	Rewrite func(m *Match) *graph.Value
	// Shared lets the rule apply though the nodes inside its match have other
	// users, and so stay in the graph.
	Shared bool
	// Explains makes the rule leave a remark when it declines or waits for an input.
	Explains bool
}

type binding struct {
	name  string
	value *graph.Value
}

// Match is one attempt to apply a rule.
type Match struct {
	Root   *graph.Value
	B      *graph.Builder
	Inputs *probe.Oracle

	sweep    *sweep
	bindings []binding
	inside   []*graph.Node // what the replacement stands for, Root's node first
	subject  *graph.Node
	merged   *graph.Node
	fused    bool
	final    bool   // merged is not to be rewritten
	detail   string // the fused node's description, or the reason to decline
}

// Value returns the value that the pattern gave a name, or nil.
func (m *Match) Value(name string) *graph.Value {
	for _, b := range m.bindings {
		if b.name == name {
			return b.value
		}
	}
	return nil
}

// Absorb makes nodes part of the match, as if the pattern had named their ops.
func (m *Match) Absorb(nodes ...*graph.Node) {
	for _, n := range nodes {
		if !slices.Contains(m.inside, n) {
			m.inside = append(m.inside, n)
		}
	}
}

// Decline gives the reason why a near match stays as it is, and returns nil.
func (m *Match) Decline(format string, args ...any) *graph.Value {
	m.detail = fmt.Sprintf(format, args...)
	return nil
}

// Concerns names the node that a refusal is about, in place of the root. A
// pattern that is declined at several roots then leaves one remark.
func (m *Match) Concerns(n *graph.Node) { m.subject = n }

// Merge marks v's node as standing for the match: it takes over the names of the nodes inside.
func (m *Match) Merge(v *graph.Value) *graph.Value {
	m.merged = v.Node
	return v
}

// Fuse is Merge, and reports n with its attributes and the given notes.
func (m *Match) Fuse(n *graph.Node, notes string) *graph.Value {
	m.fused, m.detail = true, fmt.Sprint(*n.Attrs)+notes
	return m.Settle(n)
}

// Settle is Merge for a node that no rule of this sweep is to rewrite again.
func (m *Match) Settle(n *graph.Node) *graph.Value {
	m.final = true
	return m.Merge(n.Out[0])
}

// Escapes declines if a node inside the match has a user outside. The engine
// checks that in any case; a rule asks earlier to avoid needless guards.
func (m *Match) Escapes() bool {
	inner := map[*graph.Value]int{}
	for _, n := range m.inside {
		for _, v := range n.In {
			inner[v]++
		}
	}
	for _, n := range m.inside[1:] {
		v := n.Out[0]
		if m.Uses(v) <= inner[v] && !pinned(n) {
			continue
		}
		if !pinned(n) {
			m.sweep.shared = append(m.sweep.shared, v)
		}
		if user := m.sweep.user(v, m.inside); user != nil {
			m.Decline("the result of %s is also used by %s", Describe(n), Describe(user))
		} else {
			m.Decline("the result of %s is also read; to fuse, do not Read it or make it an output", Describe(n))
		}
		return true
	}
	return false
}

// Uses counts the operands and outputs that are v.
func (m *Match) Uses(v *graph.Value) int { return m.sweep.use(v).count }

// SoleUser returns the node that is the only use of v, or nil.
func (m *Match) SoleUser(v *graph.Value) *graph.Node {
	if m.Uses(v) > 1 {
		m.sweep.shared = append(m.sweep.shared, v)
	}
	if m.Uses(v) != 1 || pinned(v.Node) {
		return nil
	}
	return m.sweep.user(v, nil)
}

// Feeds reports whether a node of the given op uses v.
func (m *Match) Feeds(v *graph.Value, op graph.Op) bool {
	return slices.ContainsFunc(m.sweep.use(v).users, func(n *graph.Node) bool { return n.Op == op && m.sweep.of(n).live > 0 })
}

// Scored reports whether v is a function of a graph.Score. Only elementwise ops may use such a value.
func (m *Match) Scored(v *graph.Value) bool {
	n, s := v.Node, m.sweep.of(v.Node)
	if !s.known {
		s.scored, s.known = n.Op == graph.Score || n.Op.Class() == graph.Elementwise && slices.ContainsFunc(n.In, m.Scored), true
	}
	return s.scored
}

// names lists the user's nodes inside the match, those nearest the root last.
func (m *Match) names() []string {
	var names []string
	for _, n := range slices.Backward(m.inside) {
		names = append(names, n.Names...)
	}
	return lists.Unique(names)
}

// Describe names a node for the user.
func Describe(n *graph.Node) string {
	if len(n.Names) == 0 {
		return string(n.Op)
	}
	return fmt.Sprintf("%s %q", n.Op, n.Names[len(n.Names)-1])
}
