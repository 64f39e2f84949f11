package tests

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
	"pgregory.net/rapid"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// doublingOp is an op of the user's for both machines.
type doublingOp struct{ *optest.UserOp }

func (doublingOp) DoDiff(_ G.ExecutionContext, in G.Nodes, out *G.Node) error {
	sum, _ := in[0].Grad()
	dy, _ := out.Grad()
	data, _ := gvalue.Bytes(dy)
	if err := gvalue.Add(sum, data); err != nil {
		return err
	}
	return gvalue.Add(sum, data)
}

// tangle builds a graph of square matrices from a list of choices. Each node leads to the cost.
func tangle(choices [][3]int) (cost *G.Node, weights, inner G.Nodes) {
	n := newNet(G.Float64)
	weights = G.Nodes{n.random(0.5, 3, 3), n.random(0.5, 3, 3)}
	pool, unused := slices.Clone(weights), slices.Clone(weights)
	for _, c := range choices {
		x, y := pool[c[1]%len(pool)], pool[c[2]%len(pool)]
		var z *G.Node
		switch c[0] % 5 {
		case 0:
			z, y = must(G.Tanh(x)), x
		case 1:
			z, y = doubling(x), x
		case 2:
			z = must(G.Mul(x, must(G.Sin(y))))
		case 3:
			z = must(G.Sub(x, must(G.Cos(y))))
		default:
			row := must(G.Slice(must(G.Sigmoid(y)), G.S(c[1]%3)))
			z = must(G.BroadcastHadamardProd(x, must(G.Reshape(must(G.Neg(row)), tensor.Shape{1, 3})), nil, []byte{0}))
		}
		if unused = slices.DeleteFunc(unused, func(u *G.Node) bool { return u == x || u == y }); !slices.Contains(pool, z) {
			pool, unused = append(pool, z), append(unused, z)
		}
	}
	sum := unused[0]
	for _, u := range unused[1:] {
		sum = must(G.Add(sum, u))
	}
	return summed(must(G.Square(sum))), weights, pool[len(weights):]
}

func TestRunsAmongAUsersOpsMatchTheMachine(t *testing.T) {
	choice := rapid.Custom(func(r *rapid.T) [3]int { return [3]int(rapid.SliceOfN(rapid.IntRange(0, 59), 3, 3).Draw(r, "choice")) })
	rapid.Check(t, func(r *rapid.T) {
		choices := rapid.SliceOfN(choice, 1, 10).Draw(r, "choices")
		route := rapid.SampledFrom([]string{"Grad before", "Grad after", "LispMachine"}).Draw(r, "route")
		early := rapid.Uint16().Draw(r, "the nodes asked for before the run")

		cost, weights, inner := tangle(choices)
		reference := fusegraph.NewLispMachine(cost.Graph())
		defer reference.Close()
		check(r, reference.RunAll())
		want := observe(t, slices.Concat(weights, inner)...)

		cost, weights, inner = tangle(choices)
		if route == "Grad before" {
			gradsOf(t, cost, weights...)
		}
		o, err := fusegraph.Optimize(cost.Graph(), onCPU)
		check(r, err)
		defer o.Close()
		for i, n := range inner {
			if early>>i&1 == 1 {
				o.Node(n)
			}
		}
		if route == "Grad after" {
			gradsOf(t, o.Node(cost), mapped(o, weights)...)
		}
		if route == "LispMachine" {
			check(r, G.NewLispMachine(o.Graph).RunAll())
		} else {
			check(r, G.NewTapeMachine(o.Graph, G.TraceExec()).RunAll())
		}
		wantClose(r, "values and gradients", observe(t, mapped(o, slices.Concat(weights, inner))...), want, 1e-11)
		if route != "LispMachine" {
			runOnce(r, o.Graph, onCPU)
			wantClose(r, "under NewMachine", observe(t, mapped(o, weights)...), want[:36], 1e-11)
		}
	})
}
