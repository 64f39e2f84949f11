package tests

import (
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// oddNet has weights whose rows a GPU pads.
func oddNet(t *testing.T) (n *net, loss *G.Node, weights G.Nodes) {
	n = newNet(tensor.Float32)
	weights = G.Nodes{n.random(0.1, 77, 203), n.random(0.1, 203, 77)}
	x := must(G.Tanh(n.random(1, 70, 77)))
	y := must(G.Mul(must(G.Tanh(must(G.Mul(x, weights[0])))), weights[1]))
	loss = must(G.Mean(must(G.Square(must(G.Sub(y, x))))))
	_, err := G.Grad(loss, weights...)
	check(t, err)
	return n, loss, weights
}

func TestResidentWeightsArePaddedWhereTheyLie(t *testing.T) {
	for _, p := range []fusegraph.Precision{fusegraph.Native, fusegraph.BF16} {
		n, _, weights := oddNet(t)
		plan := explain(t, n.ExprGraph, onH100, fusegraph.WithPrecision(p), fusegraph.WithResident(weights...)).Plan()
		if strings.Count(plan, "resident input, rows of") != len(weights) || strings.Contains(plan, "when its inputs have changed") {
			t.Errorf("%v: want each weight padded, and no copy of it:\n%s", p, plan)
		}
	}
}

func TestPaddedWeightsFollowStepsAndWrites(t *testing.T) {
	needGPU(t)
	for p, tolerance := range map[fusegraph.Precision]float64{fusegraph.Native: 1e-4, fusegraph.BF16: 1e-2} {
		history := func(device string) (losses, last list) {
			n, loss, weights := oddNet(t)
			vm := machine(t, n.ExprGraph, fusegraph.WithDevice(device), fusegraph.WithPrecision(p), fusegraph.WithResident(weights...))
			solver := fusegraph.NewVanillaSolver(G.WithLearnRate(1))
			losses = train(t, vm, solver, loss, weights, 4)
			check(t, vm.Download(weights[0]))
			data := weights[0].Value().Data().([]float32)
			for i := range data {
				data[i] *= -1
			}
			losses = append(losses, train(t, vm, solver, loss, weights, 3)...)
			return losses, append(floats(t, weights[0].Value()), floats(t, weights[1].Value())...)
		}
		wantLosses, wantWeights := history("cpu")
		losses, weights := history("cuda")
		wantClose(t, "losses", losses, wantLosses, tolerance)
		wantClose(t, "weights", weights, wantWeights, tolerance)
	}
}
