package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mesh"
)

// mover adds the nodes that take one rank's shard of a value from one spec to another.
type mover struct {
	*graph.Builder
	*Result
	rank int
}

func (m mover) localType(t graph.Type, s mesh.Spec) graph.Type {
	return graph.Type{DType: t.DType, Shape: m.Mesh.Local(s, t.Shape)}
}

func (m mover) ranks(axes []int) int {
	n := 1
	for _, a := range axes {
		n *= m.Mesh[a].Size
	}
	return n
}

func (m mover) collective(op graph.Op, x *graph.Value, axes []int, c graph.Comm, cause string) *graph.Value {
	c.Ranks, c.Order = m.ranks(axes), len(m.Collectives)
	y := m.With(op, graph.Attrs{Axes: axes, Comm: c}, x)
	larger := x.Type
	if op == graph.AllGather {
		larger = y.Type
	}
	m.Collectives = append(m.Collectives, Collective{op, axes, larger, cause, m.Names})
	return y
}

// stacking describes a shard under the spec coarse as a stack of shards under
// fine, which splits it further on some mesh axes. The first has the shape
// digits, and transposing that by order puts those axes in front.
func (m mover) stacking(whole graph.Shape, coarse, fine mesh.Spec) (axes []int, digits graph.Shape, order []int) {
	var place [mesh.MaxAxes]int
	var rest []int
	for _, d := range m.Mesh.Digits(fine, whole.Len()) {
		switch {
		case d.Axis < 0:
			rest = append(rest, len(digits))
		case coarse[d.Axis] == 0:
			axes, place[d.Axis] = append(axes, d.Axis), len(digits)
		default:
			continue
		}
		digits = append(digits, d.Size)
	}
	slices.Sort(axes)
	for _, a := range axes {
		order = append(order, place[a])
	}
	return axes, digits, append(order, rest...)
}

// cut takes x to a spec that splits it further, which needs no communication.
func (m mover) cut(x *graph.Value, whole graph.Shape, from, to mesh.Spec) *graph.Value {
	if from == to {
		return x
	}
	axes, digits, order := m.stacking(whole, from, to)
	x = m.Reshape(x, digits...)
	for i, a := range axes {
		x = m.Slice(x, order[i], m.Mesh.Coord(m.rank, a), 1, 1)
	}
	return m.Reshape(x, m.Mesh.Local(to, whole)...)
}

// gather takes x to a spec that splits it on fewer mesh axes.
func (m mover) gather(x *graph.Value, whole graph.Shape, from, to mesh.Spec, cause string) *graph.Value {
	if from == to {
		return x
	}
	axes, digits, order := m.stacking(whole, to, from)
	stacked, back := make(graph.Shape, len(order)), make([]int, len(order))
	for i, digit := range order {
		stacked[i], back[digit] = digits[digit], i
	}
	x = m.Reshape(m.collective(graph.AllGather, x, axes, graph.Comm{}, cause), stacked...)
	return m.Reshape(m.Transpose(x, back...), m.Mesh.Local(to, whole)...)
}
