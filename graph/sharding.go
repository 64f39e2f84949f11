package graph

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Sharding returns the rule by which n can be split over a mesh. A composite
// that has none is split as its decomposition is; any other op needs whole operands.
func (n *Node) Sharding() *mesh.Rule {
	switch d := defs[n.Op]; {
	case d.shard != nil:
		return d.shard(n)
	case d.class == Elementwise:
		return byPosition(n)
	}
	return nil
}

type factors = []mesh.Factor

func factor(label mesh.Label, size int) mesh.Factor { return mesh.Factor{Label: label, Size: size} }
func whole(size int) mesh.Factor                    { return factor(mesh.Whole, size) }

// axisLabel is the label that byAxis gives an axis. Rules take their own labels from below 0.
func axisLabel(axis int) mesh.Label { return mesh.Label(axis + 1) }

// byAxis gives each axis of v a label of its own, but for those that must be whole.
func byAxis(v *Value, wholeAxes ...int) factors {
	f := make(factors, v.Rank())
	for axis, size := range v.Shape {
		if f[axis] = factor(axisLabel(axis), size); slices.Contains(wholeAxes, axis) {
			f[axis] = whole(size)
		}
	}
	return f
}

// splitAxis is byAxis, with other factors in place of one axis.
func splitAxis(v *Value, axis int, into ...mesh.Factor) factors {
	return slices.Replace(byAxis(v), axis, axis+1, into...)
}

// ruleOf is the rule of an op with one result.
func ruleOf(out factors, in ...factors) *mesh.Rule { return &mesh.Rule{In: in, Out: []factors{out}} }

// byPosition is the rule of an op whose operands and result match element for element.
func byPosition(n *Node) *mesh.Rule {
	all := factors{factor(1, n.Out[0].Len())}
	return ruleOf(all, slices.Repeat([]factors{all}, len(n.In))...)
}
