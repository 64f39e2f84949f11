package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// skipped is the index that makes an Overwrite replace nothing.
const skipped = -1

// indexed returns the factor of the table's indexed axis, if the node is a Gather, a Scatter or an Overwrite.
func (s site) indexed() (mesh.Factor, bool) {
	switch s.Op {
	case graph.Gather, graph.Overwrite:
		return s.in(0)[s.Axes[0]], true
	case graph.Scatter:
		return s.out(0)[s.Axes[0]], true
	default:
		return mesh.Factor{}, false
	}
}

// lookUp runs a node that indexes a table along an axis that ranks split.
// Each takes zeros for the indices that belong to the others, or skips them.
func (e *emitter) lookUp(s site, sp split, rows mesh.Factor) {
	in, axes := e.operands(s, sp), sp.on(rows.Label).list()
	slices.SortFunc(axes, func(a, b int) int { return sp[b].step - sp[a].step })
	if s.Op == graph.Overwrite {
		given := e.Convert(in[2], graph.F64)
		written := e.Scalar(graph.Ne, given, skipped)
		index, own := e.localIndex(e.Convert(e.Op(graph.Mul, given, written), graph.I64), rows.Size, sp, axes)
		in[2] = e.Convert(e.Op(graph.Select, e.Op(graph.Mul, own, written), index, e.Fill(index.Type, skipped)), graph.I64)
		e.define(s, sp, e.apply(s, sp, in)...)
		return
	}
	index, own := e.localIndex(in[1], rows.Size, sp, axes)
	in[1] = e.Convert(index, graph.I64)
	masked := func(x *graph.Value) *graph.Value {
		mask := e.Reshape(e.Convert(own, x.DType), slices.Repeat(graph.Shape{1}, x.Rank()).With(s.Axes[0], own.Len())...)
		return e.Op(graph.Select, e.Broadcast(mask, x.Shape), x, e.Fill(x.Type, 0))
	}
	if s.Op == graph.Gather {
		e.define(s, sp, masked(e.apply(s, sp, in)[0]))
	} else {
		e.define(s, sp, e.apply(s, sp, []*graph.Value{masked(in[0]), in[1]})...)
	}
}

// localIndex returns, in float64, each index's place in the shard that holds it, and whether
// that is this rank's. The mesh axes that split the rows are given outermost first.
func (e *emitter) localIndex(indices *graph.Value, rows int, sp split, axes []int) (index, own *graph.Value) {
	// Looking an index up among the rows' numbers makes a bad one fail as it would unsharded.
	numbers := e.Iota(graph.Type{DType: graph.F64, Shape: graph.Shape{rows}}, 0)
	index = e.With(graph.Gather, graph.Attrs{Axes: []int{0}}, numbers, indices)
	own = e.Fill(index.Type, 1)
	for _, a := range axes { // each takes its coordinate out of the index
		step, size := float64(sp[a].step), float64(e.Mesh[a].Size)
		run := e.Op(graph.Floor, e.Scalar(graph.Div, index, step))
		outer := e.Op(graph.Floor, e.Scalar(graph.Div, run, size))
		coord := e.Op(graph.Sub, run, e.Scalar(graph.Mul, outer, size))
		own = e.Op(graph.Mul, own, e.Scalar(graph.Eq, coord, float64(e.Mesh.Coord(e.rank, a))))
		index = e.Op(graph.Add, index, e.Scalar(graph.Mul, e.Op(graph.Sub, outer, run), step))
	}
	return index, own
}
