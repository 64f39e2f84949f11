package graph

import (
	"errors"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Host runs Attrs.Host.
const Host Op = "host"

func init() {
	defs[Host] = &def{
		class: Other, traits: Fails, arity: -1, attrs: "host",
		infer: func(_ []Type, a *Attrs) ([]Type, error) {
			if a.Host == nil || len(a.Host.Results()) == 0 {
				return nil, errors.New("want an op with at least one result")
			}
			return a.Host.Results(), nil
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			operands := lists.Tabulate(len(in), func(i int) Tensor { return tensorOf(n.In[i].Type, in[i]) })
			results := lists.Map(n.Out, func(v *Value) Tensor { return NewTensor(v.Type, nil) })
			err := n.Host.Do(operands, results)
			return lists.Map(results, wordsOf), err
		},
		grad: func(b *Builder, n *Node, dy []*Value, need []bool) []*Value { return n.Host.Grad(b, n, dy, need) },
	}
}
