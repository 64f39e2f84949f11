package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// expr says how to compute each element of a value from stored ones. Views are
// folded into the memrefs at its leaves. An expr is never changed once made.
type expr struct {
	kind      plan.Kind
	op        graph.Op // elementwise, or Dequantize
	args      []*expr
	value     float64
	at        memref  // Load, Index, Keep, Uniform
	from      *stored // Load
	ordinal   int
	threshold uint32
	// scored marks a function of attention's scores, which can only be computed in that kernel.
	scored bool
}

// stored is a value in memory.
type stored struct {
	at      memref
	writers []*fusionNode // none for an input or a constant
	// windowed marks the image of a convolution, which GEMMs read in place whatever the strides.
	windowed bool
	// normalized marks the operand of a batch norm, which every loop of its backward pass loads in any case.
	normalized bool
	normalizes bool // it holds the moments of columns
}

func load(s *stored) *expr { return &expr{kind: plan.Load, at: s.at, from: s} }

func (e *expr) positional() bool {
	return e.kind == plan.Load || e.kind == plan.Index || e.kind == plan.Keep || e.kind == plan.Uniform
}

// nodes lists each node of e once, operands first.
func (e *expr) nodes() []*expr {
	const few = 64 // a search of so many is quicker than a map
	all := make([]*expr, 0, 8)
	var later map[*expr]bool
	var visit func(*expr)
	visit = func(e *expr) {
		if slices.Contains(all[:min(len(all), few)], e) || later[e] {
			return
		}
		for _, a := range e.args {
			visit(a)
		}
		if all = append(all, e); len(all) == few {
			later = map[*expr]bool{}
		} else if len(all) > few {
			later[e] = true
		}
	}
	visit(e)
	return all
}

func (e *expr) loads() []*expr {
	return slices.DeleteFunc(e.nodes(), func(n *expr) bool { return n.kind != plan.Load })
}

// moved returns e with move applied to every memref, if it applies to all.
func (e *expr) moved(move func(memref) (memref, bool)) (*expr, bool) {
	image := map[*expr]*expr{}
	for _, old := range e.nodes() {
		n := *old
		n.args = lists.Map(old.args, func(a *expr) *expr { return image[a] })
		if old.positional() {
			var ok bool
			if n.at, ok = move(old.at); !ok {
				return nil, false
			}
		}
		image[old] = &n
	}
	return image[e], true
}

// compose returns the view w of e, if every memref allows that.
func (e *expr) compose(w layout.Walk) (*expr, bool) {
	return e.moved(func(a memref) (memref, bool) { return a.compose(w) })
}

// scalar reports whether e is the same at every position.
func (e *expr) scalar() bool {
	return !e.scored && !slices.ContainsFunc(e.nodes(), func(n *expr) bool { return n.at.Modes.Distinct() > 1 })
}

// spread returns a scalar at each of n positions.
func (e *expr) spread(n int) *expr {
	e, _ = e.moved(func(a memref) (memref, bool) { return memref{a.buffer, layout.Join(a.Offset, layout.Of(n, 0))}, true })
	return e
}

// splits reports whether every memref of e can be split into rows of cols elements.
func (e *expr) splits(cols int) bool {
	return !slices.ContainsFunc(e.nodes(), func(n *expr) bool {
		_, ok := n.at.view(cols)
		return n.positional() && !ok
	})
}

// cost returns the number of nodes in e, and how many different loads read at least the given number of elements.
// Those of a batch norm's operand are free.
func (e *expr) cost(atLeast int) (size, loads int) {
	var seen []memref
	all := e.nodes()
	for _, n := range all {
		if n.kind == plan.Load && !n.from.normalized && n.at.Modes.Distinct() >= atLeast && !slices.ContainsFunc(seen, n.at.equal) {
			seen = append(seen, n.at)
		}
	}
	return len(all), len(seen)
}
