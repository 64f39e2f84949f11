package tests

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// route runs a graph once, and returns the node that stands for each of the graph's.
type route func(t *testing.T, g *G.ExprGraph) func(*G.Node) *G.Node

// eachRoute runs f with NewMachine, and with Optimize and a TapeMachine, on each device.
func eachRoute(t *testing.T, f func(t *testing.T, run route)) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		t.Run("NewMachine", func(t *testing.T) {
			f(t, func(t *testing.T, g *G.ExprGraph) func(*G.Node) *G.Node {
				runOnce(t, g, device)
				return func(n *G.Node) *G.Node { return n }
			})
		})
		t.Run("Optimize", func(t *testing.T) {
			f(t, func(t *testing.T, g *G.ExprGraph) func(*G.Node) *G.Node {
				o := optimized(t, g, device)
				check(t, G.NewTapeMachine(o.Graph).RunAll())
				return o.Node
			})
		})
	})
}

// wantRefusal fails unless every way to compile g gives an error that mentions each part.
func wantRefusal(t *testing.T, g *G.ExprGraph, parts ...string) {
	t.Helper()
	_, err := fusegraph.NewMachine(g, fusegraph.WithDevice("cpu"))
	wantError(t, err, parts...)
	_, err = fusegraph.Explain(g, fusegraph.WithDevice("cpu"))
	wantError(t, err, parts...)
	_, err = fusegraph.Optimize(g, fusegraph.WithDevice("cpu"))
	wantError(t, err, parts...)
}

func gradsOf(t *testing.T, cost *G.Node, wrt ...*G.Node) G.Nodes {
	t.Helper()
	grads, err := G.Grad(cost, wrt...)
	check(t, err)
	return grads
}

func summed(x *G.Node) *G.Node { return must(G.Sum(x)) }

func named(name string, n *G.Node) *G.Node {
	G.WithName(name)(n)
	return n
}

// slopes returns the central differences of a cost in each element of a float64 input.
func slopes(t *testing.T, cost, x *G.Node) (all list) {
	t.Helper()
	const step = 1e-6
	m := machine(t, cost.Graph(), fusegraph.WithDevice("cpu"), fusegraph.WithOutputs(cost))
	data := x.Value().Data().([]float64)
	for i, old := range data {
		at := func(value float64) float64 {
			data[i] = value
			check(t, m.RunAll())
			return floats(t, cost.Value())[0]
		}
		all = append(all, (at(old+step)-at(old-step))/(2*step))
		data[i] = old
	}
	return all
}

func TestGradientPenalty(t *testing.T) {
	tanh := func(z *G.Node) *G.Node { return must(G.Tanh(z)) }
	for name, activate := range map[string]func(*G.Node) *G.Node{
		"Tanh":        tanh,
		"nn.GELU":     func(z *G.Node) *G.Node { return must(nn.GELU(z)) },
		"InverseSqrt": func(z *G.Node) *G.Node { return must(G.InverseSqrt(must(G.Exp(z)))) },
		"Log2":        func(z *G.Node) *G.Node { return must(G.Log2(must(G.Softplus(z)))) },
		"Slice":       func(z *G.Node) *G.Node { return tanh(must(G.Slice(z, nil, G.S(1, 3)))) },
		"nn.Attention": func(z *G.Node) *G.Node {
			z = must(G.Reshape(z, tensor.Shape{1, 1, 2, 4}))
			return must(nn.Attention(z, tanh(z), z, nn.AttentionOptions{}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(tensor.Float64)
			x, w := n.random(1, 2, 3), n.random(0.5, 3, 4)
			score := summed(activate(must(G.Mul(x, w))))
			dx := gradsOf(t, score, x)[0]
			cost := must(G.Add(score, summed(must(G.Square(dx)))))
			gradsOf(t, cost, w)
			wantX, wantW := slopes(t, score, x), slopes(t, cost, w)
			eachRoute(t, func(t *testing.T, run route) {
				node := run(t, n.ExprGraph)
				wantClose(t, "the input's gradient", gradient(t, node(x)), wantX, 1e-7)
				wantClose(t, "the weight's gradient", gradient(t, node(w)), wantW, 1e-7)
			})
		})
	}
}

func TestGradientPenaltyInLowPrecision(t *testing.T) {
	penalized := func(t *testing.T, opts ...fusegraph.Option) list {
		n := newNet(tensor.Float32)
		x, w := n.random(1, 16, 16), n.random(0.2, 16, 16)
		dx := gradsOf(t, must(G.Mean(must(G.Tanh(must(G.Mul(x, w)))))), x)[0]
		gradsOf(t, must(G.Mean(must(G.Square(dx)))), w)
		runOnce(t, n.ExprGraph, opts...)
		return gradient(t, w)
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		want := penalized(t, device)
		for _, p := range []fusegraph.Precision{fusegraph.BF16, fusegraph.FP16} {
			wantClose(t, p.String(), penalized(t, device, fusegraph.WithPrecision(p)), want, 0.03)
		}
	})
}

// The generator's Grad reaches the critic's nodes first, so Gorgonia leaves the fake batch out of the critic's gradient.
func TestAGradForEachNetwork(t *testing.T) {
	for _, shared := range []bool{false, true} {
		t.Run(fmt.Sprint("the costs share nodes: ", shared), func(t *testing.T) {
			n := newNet(tensor.Float64)
			gw, dw, db := n.random(0.5, 2, 3), n.random(0.5, 3, 2), n.random(0.5, 4, 2)
			critic := func(x *G.Node) *G.Node {
				return must(G.Mean(must(G.Tanh(must(G.Add(must(G.Mul(x, dw)), db))))))
			}
			fake := must(G.Tanh(must(G.Mul(n.random(1, 4, 2), gw))))
			gCost := must(G.Neg(critic(fake)))
			if !shared {
				fake = n.random(1, 4, 3)
			}
			dCost := must(G.Sub(critic(fake), critic(n.random(1, 4, 3))))
			want := slices.Concat(slopes(t, gCost, gw), slopes(t, dCost, dw), slopes(t, dCost, db))
			gradsOf(t, gCost, gw)
			gradsOf(t, dCost, dw, db)
			eachRoute(t, func(t *testing.T, run route) {
				node := run(t, n.ExprGraph)
				wantClose(t, "the gradients", slices.Concat(gradient(t, node(gw)), gradient(t, node(dw)), gradient(t, node(db))), want, 1e-7)
			})
		})
	}
}

func TestGradOfOneInputTwice(t *testing.T) {
	t.Run("the second result is used", func(t *testing.T) {
		n := newNet(tensor.Float64)
		w := n.input(list{3, 1}, 2)
		h := must(G.Square(w))
		gradsOf(t, summed(h), w)
		var second G.Value
		G.Read(gradsOf(t, summed(must(G.Add(must(G.Cube(h)), must(G.HadamardProd(w, must(G.Sin(w))))))), w)[0], &second)
		eachRoute(t, func(t *testing.T, run route) {
			wantClose(t, "the first gradient", gradient(t, run(t, n.ExprGraph)(w)), list{6, 2}, 0)
			wantClose(t, "the second", floats(t, second), list{1458 + math.Sin(3) + 3*math.Cos(3), 6 + math.Sin(1) + math.Cos(1)}, 1e-12)
		})
	})
	t.Run("a third derivative", func(t *testing.T) {
		n := newNet(tensor.Float64)
		x := n.input(list{3, 1}, 2)
		y := must(G.Cube(x))
		for range 3 {
			y = gradsOf(t, summed(y), x)[0]
		}
		var third G.Value
		G.Read(y, &third)
		eachRoute(t, func(t *testing.T, run route) {
			run(t, n.ExprGraph)
			wantClose(t, "the derivative", floats(t, third), list{6, 6}, 1e-12)
		})
	})
	t.Run("a shared trunk whose gradients are both read", func(t *testing.T) {
		n := newNet(tensor.Float64)
		w := named("w", n.random(1, 2))
		trunk := must(G.Tanh(w))
		var grads [2]G.Value
		for i := range grads {
			head := n.random(1, 2)
			G.Read(gradsOf(t, must(G.Mul(trunk, head)), w, head)[0], &grads[i])
		}
		wantRefusal(t, n.ExprGraph, `"w"`, "call Grad once")
	})
	for name, second := range map[string]func(w, h, v *G.Node) (*G.Node, G.Nodes){
		"both results are one node":   func(w, h, _ *G.Node) (*G.Node, G.Nodes) { return must(G.Cube(h)), G.Nodes{w} },
		"the second is not used":      func(w, _, _ *G.Node) (*G.Node, G.Nodes) { return must(G.Cube(w)), G.Nodes{w} },
		"the second cost is one node": func(w, h, _ *G.Node) (*G.Node, G.Nodes) { return must(G.Neg(summed(h))), G.Nodes{w} },
		"beside a new input": func(w, h, v *G.Node) (*G.Node, G.Nodes) {
			return must(G.HadamardProd(must(G.Cube(h)), v)), G.Nodes{w, v}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(tensor.Float64)
			w := named("w", n.input(list{3}, 2))
			h := must(G.Square(w))
			first := named("first", summed(h))
			dw := gradsOf(t, first, w)[0]
			y, wrt := second(w, h, n.input(list{1}, 2))
			gradsOf(t, named("second", summed(y)), wrt...)
			wantRefusal(t, n.ExprGraph, `"w"`, `"first"`, `"second"`, "call Grad once")

			runOnce(t, n.SubgraphRoots(first, dw), fusegraph.WithDevice("cpu"))
			wantClose(t, "the first cost's subgraph", gradient(t, w), list{6, 6}, 0)
		})
	}
}

// addInto is a + b. Its gradient op returns a's gradient, and writes twice that into a placeholder for b's.
func addInto(placeholder func(b *G.Node) *G.Node) *optest.UserOp {
	backward := &optest.UserOp{Name: "gradient of add", Operands: 2, Forward: func(in ...G.Value) (G.Value, error) {
		for i, dy := range in[0].Data().([]float64) {
			in[1].Data().([]float64)[i] = 2 * dy
		}
		return G.CloneValue(in[0])
	}}
	return &optest.UserOp{
		Name: "add", Operands: 2,
		Forward: func(in ...G.Value) (G.Value, error) { return tensor.Add(in[0], in[1]) },
		Backward: func(in G.Nodes, _, dy *G.Node) (G.Nodes, error) {
			db := placeholder(in[1])
			da, err := G.ApplyOp(backward, dy, db)
			return G.Nodes{da, db}, err
		},
	}
}

func TestPlaceholdersGetWhatIsWritten(t *testing.T) {
	iop := func(b *G.Node) *G.Node { return must(G.ApplyOp(G.Iop{}, b)) }
	scratch := func(b *G.Node) *G.Node {
		return G.NewVector(b.Graph(), b.Dtype(), G.WithShape(b.Shape()...), G.WithName("db"), G.WithInit(G.Zeroes()))
	}
	eachRoute(t, func(t *testing.T, run route) {
		for name, placeholder := range map[string]func(*G.Node) *G.Node{"Iop": iop, "input": scratch} {
			n := newNet(tensor.Float64)
			a, b := n.input(list{1, 2}, 2), n.input(list{30, 40}, 2)
			once := must(G.ApplyOp(addInto(placeholder), a, b))
			twice := must(G.ApplyOp(addInto(placeholder), must(G.HadamardProd(once, n.input(list{3, 5}, 2))), b))
			gradsOf(t, summed(twice), b)
			wantClose(t, name+": the gradient", gradient(t, run(t, n.ExprGraph)(b)), list{8, 12}, 0)
			wantClose(t, name+": the operand", floats(t, b.Value()), list{30, 40}, 0)
		}

		n := newNet(tensor.Float64)
		x := n.input(list{1, 2}, 2)
		second := iop(x)
		must(G.ApplyOp(&optest.UserOp{Name: "two results", Operands: 1, Forward: func(in ...G.Value) (G.Value, error) {
			copy(in[0].Data().([]float64), list{7, 8})
			return G.CloneValue(in[0])
		}}, second))
		y := must(G.Add(second, x))
		wantClose(t, "a forward op's second result", floats(t, run(t, n.ExprGraph)(y).Value()), list{8, 10}, 0)
	})
}
