package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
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
// modes, and transposing that by order puts those axes in front.
func (m mover) stacking(whole graph.Shape, coarse, fine mesh.Spec) (axes []int, modes graph.Shape, order []int) {
	var place [mesh.MaxAxes]int
	var rest []int
	for _, d := range m.Mesh.Modes(fine, whole.Len()) {
		switch {
		case d.Axis < 0:
			rest = append(rest, len(modes))
		case coarse[d.Axis].Stride == 0:
			axes, place[d.Axis] = append(axes, d.Axis), len(modes)
		default:
			continue
		}
		modes = append(modes, d.Size)
	}
	slices.Sort(axes)
	for _, a := range axes {
		order = append(order, place[a])
	}
	return axes, modes, append(order, rest...)
}

// cut takes x to a spec that splits it further, which needs no communication.
func (m mover) cut(x *graph.Value, whole graph.Shape, from, to mesh.Spec) *graph.Value {
	if from == to {
		return x
	}
	axes, modes, order := m.stacking(whole, from, to)
	x = m.Reshape(m.sortByRank(x, from, to, true), modes...)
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
	axes, modes, order := m.stacking(whole, to, from)
	stacked, back := make(graph.Shape, len(order)), make([]int, len(order))
	for i, mode := range order {
		stacked[i], back[mode] = modes[mode], i
	}
	x = m.Reshape(m.collective(graph.AllGather, x, axes, graph.Comm{}, cause), stacked...)
	return m.Reshape(m.sortByRank(m.Transpose(x, back...), to, from, false), m.Mesh.Local(to, whole)...)
}

// scatter sums x over the mesh axes that to adds to from, and leaves each rank its shard.
func (m mover) scatter(x *graph.Value, whole graph.Shape, from, to mesh.Spec, cause string) *graph.Value {
	axes, modes, order := m.stacking(whole, from, to)
	stacked := slices.Concat([]int{m.ranks(axes)}, m.Mesh.Local(to, whole))
	return m.collective(graph.ReduceScatter, m.Reshape(m.Transpose(m.Reshape(m.sortByRank(x, from, to, true), modes...), order...), stacked...), axes, graph.Comm{}, cause)
}

// sortByRank reorders a shard under the spec coarse so that the stripes which fine adds
// have no ratios: each block then holds one rank's elements after another's. Or it undoes that.
func (m mover) sortByRank(x *graph.Value, coarse, fine mesh.Spec, sort bool) *graph.Value {
	for _, a := range fine.Axes() {
		stripe, ranks := fine[a], m.Mesh[a].Size
		if stripe.Ratio == "" || coarse[a].Stride != 0 {
			continue
		}
		run := stripe.Stride
		for _, inner := range coarse.Axes() {
			if coarse[inner].Stride < stripe.Stride {
				run /= m.Mesh[inner].Size
			}
		}
		// A part is [blocks, ranks, its share of a run]. Sorted, the parts lie side by side in each rank's row; otherwise end to end.
		from, to := ranks, 1
		if sort {
			from, to = 1, ranks
		}
		blocks, start := x.Len()/ranks/run, 0
		x = m.Reshape(x, blocks, from, to*run)
		var parts []*graph.Value
		for _, term := range stripe.Ratio.Terms() {
			size := run / stripe.Ratio.Sum() * term
			parts, start = append(parts, m.Reshape(m.Slice(x, 2, start, 1, to*size), blocks, to, from*size)), start+to*size
		}
		x = m.Concat(2, parts...)
	}
	return x
}
