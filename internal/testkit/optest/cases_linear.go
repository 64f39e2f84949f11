package optest

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

func linearCases() []Case {
	ids := []float64{4, 0, 4, 2, 1, 4}
	return []Case{
		{
			Name:  "nn.Linear of three axes",
			Build: func(k *Kit) (node, error) { return nn.Linear(k.Var(2, 3, 4), k.Var(5, 4), k.Var(5)) },
			Reference: func(k *Kit) (node, error) {
				return G.BroadcastAdd(must(G.Mul(k.Var(6, 4), must(G.Transpose(k.Var(5, 4))))), k.Var(1, 5), nil, []byte{0})
			},
		},
		{
			Name:  "nn.Linear of a vector, with no bias",
			Build: func(k *Kit) (node, error) { return nn.Linear(k.Var(4), k.Var(5, 4), nil) },
			Reference: func(k *Kit) (node, error) {
				x := k.Var(4)
				return G.Mul(k.Var(5, 4), x)
			},
		},
		{
			Name:  "nn.Linear with one output",
			Build: func(k *Kit) (node, error) { return nn.Linear(k.Var(3, 1, 4), k.Var(1, 4), nil) },
			Reference: func(k *Kit) (node, error) {
				return G.Reshape(must(G.Mul(k.Var(3, 4), k.Var(4))), tensor.Shape{3, 1})
			},
		},
		{
			Name:      "nn.Embedding",
			Build:     func(k *Kit) (node, error) { return nn.Embedding(k.Var(5, 3), k.Ints(ids, 2, 3)) },
			Reference: func(k *Kit) (node, error) { return G.ByIndices(k.Var(5, 3), k.Ints(ids, 6), 0) },
		},
	}
}
