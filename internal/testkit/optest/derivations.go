package optest

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Derivation is a way to use Grad or Backpropagate.
type Derivation struct {
	Name string
	// Calls is the number of backward passes that its gradients take.
	Calls int
	build func(t *testing.T, k *Kit) (read G.Nodes)
}

// Check wants the nodes that the derivation reads, and its variables' gradients, to be the TapeMachine's.
func (d Derivation) Check(t *testing.T, open Opener) {
	results := func(open Opener) (all []float64) {
		trial := &Trial{Kit: NewKit(G.Float64)}
		var values []G.Value
		trial.start(t, open, func() {
			nodes := d.build(t, trial.Kit)
			values = make([]G.Value, len(nodes))
			for i, n := range nodes {
				G.Read(n, &values[i])
			}
		})
		for _, v := range values {
			all = append(all, Floats(t, v)...)
		}
		return append(all, trial.Gradients(t)...)
	}
	traced := func(_ *testing.T, g *G.ExprGraph) G.VM { return G.NewTapeMachine(g, G.TraceExec()) }
	Same(t, "results", results(open), results(traced), 1e-12)
}

func grad(t *testing.T, cost node, wrt ...node) G.Nodes {
	t.Helper()
	grads, err := G.Grad(cost, wrt...)
	Must(t, err)
	return grads
}

func sumOf(x node) node { return must(G.Sum(x)) }

// Derivations returns the whole table.
func Derivations() []Derivation {
	twoTerms := func(k *Kit) (x, w, a, both *G.Node) {
		x, w = k.Var(3), k.Var(3)
		a = sumOf(must(G.Square(x)))
		return x, w, a, must(G.Add(a, sumOf(must(G.HadamardProd(x, w)))))
	}
	return []Derivation{
		{"a sum of costs", 1, func(t *testing.T, k *Kit) G.Nodes {
			x, w, _, both := twoTerms(k)
			return grad(t, must(G.Add(both, k.Var())), x, w, k.Variables[2])
		}},
		{"one term, then the sum", 2, func(t *testing.T, k *Kit) G.Nodes {
			x, w, a, both := twoTerms(k)
			return slices.Concat(grad(t, a, x), grad(t, both, w))
		}},
		{"two costs that share only data", 2, func(t *testing.T, k *Kit) G.Nodes {
			h, v, w := must(G.Tanh(k.Data(3))), k.Var(3), k.Var(3)
			return slices.Concat(grad(t, must(G.Mul(h, v)), v), grad(t, sumOf(must(G.Exp(must(G.Sub(h, w))))), w))
		}},
		{"a cost built on a gradient", 2, func(t *testing.T, k *Kit) G.Nodes {
			x, w := k.Var(3), k.Var(3)
			dx := grad(t, sumOf(must(G.Sin(x))), x)[0]
			return grad(t, sumOf(must(G.Square(must(G.HadamardProd(dx, w))))), w)
		}},
		{"a second derivative", 2, func(t *testing.T, k *Kit) G.Nodes {
			x, w := k.Var(3), k.Var(3)
			dx := grad(t, sumOf(must(G.HadamardProd(must(G.Sin(x)), w))), x)[0]
			return grad(t, sumOf(must(G.Square(dx))), w)
		}},
		{"the same cost twice", 1, func(t *testing.T, k *Kit) G.Nodes {
			x := k.Var(3)
			cost := sumOf(must(G.Add(must(G.Sin(x)), must(G.Square(x)))))
			return slices.Concat(grad(t, cost, x), grad(t, cost, x))
		}},
		{"seeds of the user's", 1, func(t *testing.T, k *Kit) G.Nodes {
			h := must(G.Mul(k.Var(2, 3), k.Var(3, 4)))
			y := must(G.Tanh(h))
			grads, err := G.Backpropagate(G.Nodes{y, h}, G.Nodes{must(G.Sub(y, k.Data(2, 4))), k.Data(2, 4)}, k.Variables)
			Must(t, err)
			return grads
		}},
		{"computing further", 1, func(t *testing.T, k *Kit) G.Nodes {
			w := k.Var(3, 2)
			dw := grad(t, k.Cost(must(G.Sigmoid(must(G.Mul(k.Data(4, 3), w))))), w)[0]
			return G.Nodes{must(G.Sub(w, must(G.Mul(dw, k.Const(0.1)))))}
		}},
		{"gradients of intermediates", 1, func(t *testing.T, k *Kit) G.Nodes {
			x := k.Var(2, 3)
			same := must(G.Reshape(x, tensor.Shape{2, 3}))
			h := must(G.Exp(same))
			grad(t, k.Cost(must(G.HadamardProd(must(G.Sin(x)), h))), x)
			return G.Nodes{same.Deriv(), h.Deriv()}
		}},
		{"a gradient inside a convolution", 1, func(t *testing.T, k *Kit) G.Nodes {
			y := must(G.Conv2d(k.Var(1, 2, 4, 4), k.Var(3, 2, 2, 2), tensor.Shape{2, 2}, nil, []int{1, 1}, nil))
			grad(t, k.Cost(y), k.Variables...)
			return G.Nodes{k.Graph.AllNodes()[2].Deriv()}
		}},
		{"a gradient that the forward graph already has", 1, func(t *testing.T, k *Kit) G.Nodes {
			a, b := k.Var(), k.Var()
			cost := must(G.Add(must(G.Mul(a, b)), must(G.Mul(b, k.Const(1)))))
			return grad(t, cost, a, b)
		}},
	}
}
