package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mesh"
)

// indexes reports whether a label is that of the indexed axis of a Gather's or a Scatter's table.
func (s site) indexes(label mesh.Label) bool {
	return (s.Op == graph.Gather || s.Op == graph.Scatter) && label == s.indexedLabel()
}

func (s site) indexedLabel() mesh.Label {
	if s.Op == graph.Scatter {
		return s.out(0)[s.Axes[0]].Label
	}
	return s.in(0)[s.Axes[0]].Label
}

// indexed runs a Gather or a Scatter. Where ranks split the table's indexed axis,
// each takes zeros for the indices that belong to the others.
func (e *emitter) indexed(s site, sp split) {
	in, axes := e.operands(s, sp), sp.on(s.indexedLabel()).list()
	if axes == nil {
		e.define(s, sp, e.apply(s, sp, in)...)
		return
	}
	// Each mesh axis takes its digit out of the index. One that is outside the table stays outside the shard.
	slices.SortFunc(axes, func(a, b int) int { return sp[b].step - sp[a].step })
	index := e.Convert(in[1], graph.F64)
	own := e.Fill(index.Type, 1)
	for _, a := range axes {
		step, size := float64(sp[a].step), float64(e.Mesh[a].Size)
		run := e.Op(graph.Floor, e.Scalar(graph.Div, index, step))
		outer := e.Op(graph.Floor, e.Scalar(graph.Div, run, size))
		digit := e.Op(graph.Sub, run, e.Scalar(graph.Mul, outer, size))
		own = e.Op(graph.Mul, own, e.Scalar(graph.Eq, digit, float64(e.Mesh.Coord(e.rank, a))))
		index = e.Op(graph.Add, index, e.Scalar(graph.Mul, e.Op(graph.Sub, outer, run), step))
	}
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
