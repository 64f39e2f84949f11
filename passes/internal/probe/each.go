package probe

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Property is something that an element may have, given its row-major position. Equal names must stand for equal functions.
type Property struct {
	Name  string
	Holds func(position int, x float64) bool
}

// Each reports whether v is known, and all its elements have the property.
// It knows views of an input, also if they are converted to I64, and expressions of constants.
func (o *Oracle) Each(v *graph.Value, p Property) bool {
	leaf, views := view.Peel(v, view.All)
	if n := leaf.Node; n.Op == graph.Convert && leaf.DType == graph.I64 {
		var inner view.Chain
		leaf, inner = view.Peel(n.In[0], view.All)
		views = views.After(inner...)
	}
	at, ok := views.Layout(leaf)
	if !ok {
		return false
	}
	count, truncates := v.Len(), v.DType.IsInt()
	examine := func(t graph.Tensor) bool {
		for i := range count {
			x := t.At(at.Offset + at.Modes.At(i))
			if truncates && x != float64(int64(x)) || !p.Holds(i, x) {
				return false
			}
		}
		return true
	}
	if leaf.Node.Op == graph.Input {
		return o.flags.ask(o, leaf, fmt.Sprint(at, truncates, p.Name), examine)
	}
	t, constant := computed(leaf)
	return constant && examine(t)
}
