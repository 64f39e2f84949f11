package graph

import "errors"

// Host runs Attrs.Host.
const Host Op = "host"

func init() {
	defs[Host] = &def{
		class: Other, arity: -1, attrs: "host",
		infer: func(_ []Type, a *Attrs) ([]Type, error) {
			if a.Host == nil || len(a.Host.Results()) == 0 {
				return nil, errors.New("want an op with at least one result")
			}
			return a.Host.Results(), nil
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			operands, results := make([]Tensor, len(in)), make([]Tensor, len(n.Out))
			for i, v := range n.In {
				operands[i] = tensorOf(v.Type, in[i])
			}
			for i, v := range n.Out {
				results[i] = NewTensor(v.Type, nil)
			}
			err := n.Host.Do(operands, results)
			out := make([][]float64, len(results))
			for i, t := range results {
				out[i] = wordsOf(t)
			}
			return out, err
		},
		grad: func(b *Builder, n *Node, dy []*Value, need []bool) []*Value { return n.Host.Grad(b, n, dy, need) },
	}
}
