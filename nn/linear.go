package nn

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// Linear is x·wᵀ + bias over the last axis of x, which may have any other axes. w has a row for
// each output, as in PyTorch's checkpoints. bias has an element for each, or is nil.
func Linear(x, w, bias *G.Node) (*G.Node, error) {
	operands := G.Nodes{x, w}
	if bias != nil {
		operands = append(operands, bias)
	}
	return apply("nn.Linear", func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		x, w, last := in[0], in[1], resolve(b, in[0], -1)
		if w.Rank() != 2 || w.Dim(1) != x.Dim(last) || w.DType != x.DType {
			b.Fail(fmt.Errorf("for x of type %v, w must be a matrix of that dtype with a row of %d for each output, got %v", x.Type, x.Dim(last), w.Type))
		}
		outputs := w.Dim(0)
		y := b.Op(graph.MatMul, b.Reshape(x, x.Shape[:last].Len(), x.Dim(last)), b.Transpose(w, 1, 0))
		for _, bias := range in[2:] {
			if bias.Len() != outputs || bias.DType != x.DType {
				b.Fail(fmt.Errorf("for w of type %v, the bias needs %d elements of that dtype, got %v", w.Type, outputs, bias.Type))
			}
			y = b.Op(graph.Add, y, b.Broadcast(b.Reshape(bias, outputs), y.Shape))
		}
		return b.Reshape(y, x.Shape.With(last, outputs)...)
	}, operands...)
}

// Embedding looks up a row of table for each of the integer ids, which may have any shape. The result
// has that shape and then the table's columns. An id outside the table fails the run.
func Embedding(table, ids *G.Node) (*G.Node, error) {
	return apply("nn.Embedding", func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		table, ids := in[0], in[1]
		if table.Rank() != 2 || !table.DType.IsFloat() || !ids.DType.IsInt() {
			b.Fail(fmt.Errorf("want a floating-point matrix and integer ids, got %v and %v", table.Type, ids.Type))
		}
		rows := b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, table, b.Convert(b.Reshape(ids, ids.Len()), graph.I64))
		return b.Reshape(rows, append(slices.Clone(ids.Shape), table.Dim(1))...)
	}, table, ids)
}
