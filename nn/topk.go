package nn

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// ArgMax gives the index of the largest element along an axis, as Ints; a negative axis counts from the end.
// The result lacks that axis. Of equal elements the first wins, and NaN counts as larger than any number.
func ArgMax(x *G.Node, axis int) (*G.Node, error) {
	return apply(fmt.Sprintf("nn.ArgMax(%d)", axis), func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		along := resolve(b, in[0], axis)
		columns := b.Node(graph.TopK, graph.Attrs{Count: 1}, rowsAlong(b, in[0], along)).Out[1]
		return b.Reshape(columns, slices.Delete(slices.Clone(in[0].Shape), along, along+1)...)
	}, x)
}

// TopK gives the k largest elements along the last axis, the largest first, and their indices as Ints.
// It orders elements as ArgMax does. The values have a gradient.
func TopK(x *G.Node, k int) (values, indices *G.Node, err error) {
	result := func(name string, i int) (*G.Node, error) {
		return apply(fmt.Sprintf("nn.TopK(%d) %s", k, name), func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
			last := resolve(b, in[0], -1)
			return b.Reshape(b.Node(graph.TopK, graph.Attrs{Count: k}, rowsAlong(b, in[0], last)).Out[i], in[0].Shape.With(last, k)...)
		}, x)
	}
	if values, err = result("values", 0); err != nil {
		return nil, nil, err
	}
	if indices, err = result("indices", 1); err != nil {
		return nil, nil, err
	}
	return values, indices, nil
}

// rowsAlong views x as a matrix whose rows run along an axis.
func rowsAlong(b *graph.Builder, x *graph.Value, axis int) *graph.Value {
	order := append(slices.Delete(lists.Iota(x.Rank()), axis, axis+1), axis)
	return b.Reshape(b.Transpose(x, order...), x.Len()/x.Shape[axis], x.Shape[axis])
}
