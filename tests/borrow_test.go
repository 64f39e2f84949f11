package tests

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/report"
)

func TestActivationsShareMemoryWithLaterGradients(t *testing.T) {
	const rows, width, layers = 260, 384, 6
	build := func() (*net, *G.Node, G.Nodes) {
		n := newNet(tensor.Float32)
		x, weights := n.random(1, rows, width), G.Nodes{}
		for range layers {
			weights = append(weights, n.random(0.05, width, width))
			x = must(G.Tanh(must(G.Mul(x, weights[len(weights)-1]))))
		}
		loss := must(G.Sum(must(G.Square(x))))
		_, err := G.Grad(loss, weights...)
		check(t, err)
		return n, loss, weights
	}
	n, loss, weights := build()
	options := []fusegraph.Option{fusegraph.WithOutputs(loss), fusegraph.WithResident(weights...)}
	r, err := fusegraph.Explain(n.ExprGraph, append(options, fusegraph.WithTarget("sm_90a"))...)
	check(t, err)
	borrowed := slices.DeleteFunc(documentOf(t, r).Buffers, func(b report.Buffer) bool { return b.Class != "borrowed" })
	if len(borrowed) < layers/2 {
		t.Fatalf("only %d temporaries lie in outputs:\n%s", len(borrowed), r.Plan())
	}

	needGPU(t)
	reference, wantLoss, want := build()
	runOnce(t, reference.ExprGraph, onCPU, fusegraph.WithOutputs(wantLoss))
	m := machine(t, n.ExprGraph, append(options, fusegraph.WithDevice("cuda"))...)
	for range 3 {
		check(t, m.RunAll())
		check(t, m.Download())
		for i, w := range weights {
			wantClose(t, "a gradient", gradient(t, w), gradient(t, want[i]), 1e-4)
		}
	}
}
