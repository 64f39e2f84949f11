package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

// smallPerceptron returns the prediction of a 4-layer perceptron.
func smallPerceptron(batch, width int) (y *G.Node, weights G.Nodes) {
	n := newNet(G.Float32)
	y = n.random(1, batch, width)
	for range 4 {
		w, bias := n.random(0.2, width, width), n.random(0.1, 1, width)
		y, weights = must(G.Tanh(must(G.BroadcastAdd(must(G.Mul(y, w)), bias, nil, []byte{0})))), append(weights, w, bias)
	}
	return y, weights
}

// BenchmarkNewMachine makes a machine, runs it once and closes it, as a library's Predict often does.
func BenchmarkNewMachine(b *testing.B) {
	for _, route := range []string{"TapeMachine", "cpu", "cuda"} {
		b.Run(route, func(b *testing.B) {
			if route == "cuda" {
				needGPU(b)
			}
			y, _ := smallPerceptron(1, 32)
			for b.Loop() {
				var vm G.VM
				var err error
				if route == "TapeMachine" {
					vm = G.NewTapeMachine(y.Graph())
				} else {
					vm, err = fusegraph.NewMachine(y.Graph(), fusegraph.WithDevice(route))
				}
				if err != nil || vm.RunAll() != nil || vm.Close() != nil {
					b.Fatal("a call failed: ", err)
				}
			}
		})
	}
}
