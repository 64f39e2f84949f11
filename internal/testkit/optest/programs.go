package optest

import (
	"fmt"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
)

// Programs returns seeded random graphs. They reuse values and the constants of
// Gorgonia's own gradients, so that it merges and rewrites many of their nodes.
func Programs(count int) (cases []Case) {
	for seed := range count {
		cases = append(cases, Case{Name: fmt.Sprint("program ", seed), Build: func(k *Kit) (node, error) {
			return program(k, rand.New(rand.NewPCG(uint64(seed), 0))), nil
		}})
	}
	return cases
}

func program(k *Kit, random *rand.Rand) node {
	values := G.Nodes{k.Var(3, 3), k.Var(3, 3)}
	scalars := G.Nodes{k.Const(1), k.Const(2), k.Var()}
	pick := func(from G.Nodes) node { return from[random.IntN(len(from))] }
	unaries := []unary{
		G.Neg, G.Sigmoid, G.Tanh, G.Sin, G.Cos,
		func(x node) (node, error) { return G.Transpose(x) },
		func(x node) (node, error) { return G.SoftMax(x, 1) },
		func(x node) (node, error) { return G.Square(must(G.Sin(x))) },
		func(x node) (node, error) { return G.Sub(x, must(G.Mean(x))) },
		func(x node) (node, error) { return G.BroadcastAdd(x, must(G.Slice(x, G.S(1))), nil, []byte{0}) },
	}
	binaries := []binary{G.Add, G.Add, G.Sub, G.HadamardProd, G.Mul}
	for range 2 + random.IntN(8) {
		x, combine := pick(values[max(len(values)-3, 0):]), binaries[random.IntN(len(binaries))]
		switch random.IntN(5) {
		case 0, 1:
			x = must(unaries[random.IntN(len(unaries))](x))
		case 2:
			x = must(combine(pick(scalars), x))
		default:
			x = must(combine(x, pick(values)))
		}
		values = append(values, x)
	}
	// Grad wants every variable to matter.
	return must(G.ReduceAdd(slices.Concat(values[len(values)-1:], k.Variables)))
}
