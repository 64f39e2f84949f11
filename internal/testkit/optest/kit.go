// Package optest has a case for every op of Gorgonia and of package nn, and
// checks any machine against them.
package optest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// Kit builds a graph with seeded inputs. Their values are exact in float32, so
// kits of both precisions build the same function.
type Kit struct {
	Graph     *G.ExprGraph
	Dtype     tensor.Dtype
	Variables G.Nodes // the inputs to differentiate with respect to
	random    *rand.Rand
	count     int
}

// NewKit starts an empty graph.
func NewKit(dt tensor.Dtype) *Kit {
	return &Kit{Graph: G.NewGraph(), Dtype: dt, random: rand.New(rand.NewPCG(1, 2))}
}

// Var is a variable with values in (-1.5, 1.5).
func (k *Kit) Var(shape ...int) *G.Node { return k.variable(k.draw(-1.5, 1.5, shape)) }

// Positive is a variable with values in (0.3, 2).
func (k *Kit) Positive(shape ...int) *G.Node { return k.variable(k.draw(0.3, 2, shape)) }

// Data is an input with values in (-1.5, 1.5) that gets no gradient.
func (k *Kit) Data(shape ...int) *G.Node { return k.draw(-1.5, 1.5, shape) }

// Given is an input with the given values that gets no gradient.
func (k *Kit) Given(values []float64, shape ...int) *G.Node { return k.input(k.Dtype, values, shape) }

// Ints is an input of dtype Int.
func (k *Kit) Ints(values []float64, shape ...int) *G.Node { return k.input(G.Int, values, shape) }

// Const is a scalar constant.
func (k *Kit) Const(x float64) *G.Node {
	if k.Dtype == G.Float32 {
		return G.NewConstant(float32(x))
	}
	return G.NewConstant(x)
}

func (k *Kit) variable(n *G.Node) *G.Node {
	k.Variables = append(k.Variables, n)
	return n
}

func (k *Kit) draw(low, high float64, shape graph.Shape) *G.Node {
	values := make([]float64, shape.Len())
	for i := range values {
		values[i] = float64(float32(low + (high-low)*k.random.Float64()))
	}
	return k.Given(values, shape...)
}

func (k *Kit) input(dt tensor.Dtype, values []float64, shape graph.Shape) *G.Node {
	d, _ := gvalue.DType(dt)
	v := gvalue.New(graph.NewTensor(graph.Type{DType: d, Shape: shape}, values))
	k.count++
	return G.NewTensor(k.Graph, dt, len(shape), G.WithShape(shape...), G.WithName(fmt.Sprint("in", k.count)), G.WithValue(v))
}

// Cost is a weighted sum of y's elements.
func (k *Kit) Cost(y *G.Node) *G.Node {
	if y.IsScalar() {
		return G.Must(G.Neg(y)) // a product would fail on CTCLoss, whose scalar is a tensor
	}
	return G.Must(G.Sum(G.Must(G.HadamardProd(y, k.Data(y.Shape()...)))))
}

// Floats returns a copy of v's elements.
func Floats(t testing.TB, v G.Value) []float64 {
	t.Helper()
	data, err := gvalue.Tensor(v)
	Must(t, err)
	return data.Float64s()
}

// Grad returns a copy of n's gradient.
func Grad(t testing.TB, n *G.Node) []float64 {
	t.Helper()
	g, err := n.Grad()
	Must(t, err)
	return Floats(t, g)
}

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Run runs a machine once, and leaves it ready for the next run.
func Run(t testing.TB, m G.VM) {
	t.Helper()
	Must(t, m.RunAll())
	m.Reset()
}

// Near reports whether each pair of elements differs by at most tolerance·(1 + |want|).
func Near(got, want []float64, tolerance float64) bool {
	return slices.EqualFunc(got, want, func(g, w float64) bool {
		return g == w || !math.IsInf(w, 0) && math.Abs(g-w) <= tolerance*(1+math.Abs(w))
	})
}

// Same fails the test unless got is Near want.
func Same(t testing.TB, what string, got, want []float64, tolerance float64) {
	t.Helper()
	if !Near(got, want, tolerance) {
		const shown = 24
		t.Errorf("%s (%d and %d elements):\n got %.10g\nwant %.10g", what, len(got), len(want),
			got[:min(len(got), shown)], want[:min(len(want), shown)])
	}
}
