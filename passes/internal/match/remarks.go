package match

import (
	"strings"

	"github.com/fusegraph/fusegraph/graph"
)

// Kind says what became of a match.
type Kind uint8

// The kinds of remark.
const (
	Fused    Kind = iota + 1 // the rule applied
	Declined                 // the graph nearly matched
	Pending                  // the outcome depends on an input that has no value yet
)

// Remark records a decision for the user.
type Remark struct {
	Kind         Kind
	Rule, Detail string
	Names        []string
}

// note is a remark, which stands only if its node survives the sweep.
type note struct {
	Remark
	about *graph.Node
	final bool // the rule applied, so no other can take the node
}

// explain returns the remarks on one attempt, and gives a fused node its names.
func (s *sweep) explain(r *Rule, m *Match, applied bool) (notes []note) {
	missing := s.oracle.Missing()
	about := m.subject
	if applied && m.merged != nil {
		about = m.merged
		about.Names = m.names()
	}
	switch {
	case !r.Explains:
		return nil
	case applied && m.fused:
		notes = append(notes, note{Remark{Fused, r.Name, strings.TrimSpace(m.detail), about.Names}, about, true})
	case m.detail != "" && (applied || len(missing) == 0):
		notes = append(notes, note{Remark{Declined, r.Name, m.detail, m.names()}, about, applied})
	}
	for _, v := range missing {
		notes = append(notes, note{Remark{Pending, r.Name, "depends on the value of " + Describe(v.Node), m.names()}, about, applied})
	}
	return notes
}

// remarks keeps the notes on nodes that are still in use, each once.
func (s *sweep) remarks() []Remark {
	type subject struct {
		node         *graph.Node
		rule, detail string
	}
	var remarks []Remark
	seen := map[subject]bool{}
	for _, n := range s.notes {
		key := subject{s.current(n.about.Out[0]).Node, n.Rule, n.Detail}
		if s.of(key.node).live == 0 || n.Kind == Declined && !n.final && key.node != n.about {
			continue
		}
		if n.Kind == Pending {
			key.node = nil // an input is worth one line, however many layers wait for it
		}
		if !seen[key] {
			seen[key] = true
			remarks = append(remarks, n.Remark)
		}
	}
	return remarks
}
