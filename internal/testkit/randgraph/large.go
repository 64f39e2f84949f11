package randgraph

import (
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// large holds graphs that would take quadratic time with a careless pass. Each has about n nodes.
var large = map[string]func(b *graph.Builder, x *graph.Value, n int) *graph.Value{
	"layers": func(b *graph.Builder, x *graph.Value, n int) *graph.Value {
		for i := range n / 10 {
			w := b.Input(x.Type)
			z := b.Op(graph.MatMul, b.Op(graph.MatMul, b.With(graph.Softmax, graph.Attrs{Axes: []int{1}}, b.Op(graph.MatMul, x, b.Transpose(x))), x), w)
			x = b.Op(graph.Add, x, b.With(graph.Dropout, graph.Attrs{Drop: graph.Drop{P: 0.1, Ordinal: i, Training: true}}, b.Op(graph.Mul, z, b.Op(graph.Sigmoid, z))))
		}
		return x
	},
	"chain": func(b *graph.Builder, x *graph.Value, n int) *graph.Value {
		for range n / 2 {
			x = b.Op(graph.Sin, b.Scalar(graph.Add, x, 0.5))
		}
		return x
	},
	"fan": func(b *graph.Builder, x *graph.Value, n int) *graph.Value {
		sum := x
		for range n / 4 {
			sum = b.Op(graph.Add, sum, b.Op(graph.Tanh, b.Op(graph.MatMul, x, b.Input(x.Type))))
		}
		return sum
	},
	"identities": func(b *graph.Builder, x *graph.Value, n int) *graph.Value {
		for range n / 3 {
			x = b.Transpose(b.Scalar(graph.Sub, b.Scalar(graph.Mul, x, 1), 0))
		}
		return x
	},
	"steps": func(b *graph.Builder, x *graph.Value, n int) *graph.Value {
		sequence, state := b.Op(graph.MatMul, b.Input(graph.Type{DType: x.DType, Shape: graph.Shape{n / 4 * 4, 4}}), x), x
		all := state
		for i := range n / 4 {
			state = b.Op(graph.Tanh, b.Op(graph.Add, state, b.Slice(sequence, 0, 4*i, 1, 4)))
			all = b.Concat(0, all, state)
		}
		return all
	},
}

// LargeKinds lists the names that Large knows.
func LargeKinds() []string { return slices.Sorted(maps.Keys(large)) }

// Large returns a graph of about n forward nodes, which also asks for the gradient of each input.
func Large(kind string, n int) (*graph.Graph, error) {
	forward, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		return []*graph.Value{large[kind](b, b.Input(graph.Type{DType: graph.F32, Shape: graph.Shape{4, 4}}), n)}
	})
	if err != nil {
		return nil, err
	}
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		inputs := b.InputsLike(forward)
		y := b.Inline(forward, inputs, nil)
		operands := append([]*graph.Value{y[0], b.Input(y[0].Type)}, inputs...)
		return append(y, b.Node(graph.Grad, graph.Attrs{Count: 1}, operands...).Out...)
	})
}
