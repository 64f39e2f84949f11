package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
)

// factor is one term of an elementwise product.
type factor struct {
	value   *graph.Value
	divides bool
}

func (f factor) constant() bool { return f.value.Node.Op == graph.Fill }

// maxFactors keeps the work for each node constant.
const maxFactors = 8

// factorsOf returns the terms of the product that the root is, however it is
// bracketed. It does not open whole, nor a product that has other users.
func factorsOf(m *match.Match, whole *graph.Value) (factors []factor, opened []*graph.Node) {
	factors = []factor{{value: m.Root}}
	for i := 0; i < len(factors) && len(factors) < maxFactors; {
		f := factors[i]
		n := f.value.Node
		if n.Op != graph.Mul && n.Op != graph.Div || f.divides || f.value == whole || f.value != m.Root && m.SoleUser(f.value) == nil {
			i++
			continue
		}
		opened = append(opened, n)
		factors = slices.Replace(factors, i, i+1, factor{value: n.In[0]}, factor{n.In[1], n.Op == graph.Div})
	}
	return factors, opened
}

// without returns the factors other than those at the given places.
func without(factors []factor, places ...int) (rest []factor) {
	for i, f := range factors {
		if !slices.Contains(places, i) {
			rest = append(rest, f)
		}
	}
	return rest
}

// times multiplies x by factors of its shape.
func times(b *graph.Builder, x *graph.Value, factors []factor) *graph.Value {
	for _, f := range factors {
		if f.divides {
			x = b.Op(graph.Div, x, f.value)
		} else {
			x = b.Op(graph.Mul, x, f.value)
		}
	}
	return x
}
