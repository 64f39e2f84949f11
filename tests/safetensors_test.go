package tests

import (
	"path/filepath"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
	"github.com/fusegraph/fusegraph/safetensors"
)

func TestSavedWeightsRewindARunningMachine(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, resident := range []bool{false, true} {
			k := optest.NewKit(tensor.Float32)
			cost := must(G.Mean(must(G.Square(must(nn.Linear(k.Data(4, 16), k.Var(8, 16), k.Var(8)))))))
			_, err := G.Grad(cost, k.Variables...)
			check(t, err)
			options := []fusegraph.Option{device, fusegraph.WithOutputs(cost)}
			if resident {
				options = append(options, fusegraph.WithResident(k.Variables...))
			}
			m, err := fusegraph.NewMachine(k.Graph, options...)
			check(t, err)
			solver := fusegraph.NewVanillaSolver(G.WithLearnRate(0.1))
			train := func() (losses []float64) {
				for range 3 {
					check(t, m.RunAll())
					losses = append(losses, optest.Floats(t, cost.Value())...)
					check(t, solver.Step(G.NodesToValueGrads(k.Variables)))
				}
				return losses
			}
			path := filepath.Join(t.TempDir(), "weights.safetensors")
			train()
			check(t, safetensors.Save(path, k.Variables...))
			want := train()
			check(t, safetensors.Load(path, k.Variables...))
			optest.Same(t, "losses after loading into trained weights", train(), want, 0)
			check(t, m.Download())
			check(t, m.RunAll())
			check(t, safetensors.Load(path, k.Variables...))
			optest.Same(t, "losses after loading into plain tensors", train(), want, 0)
			check(t, m.Close())
			check(t, solver.Close())
		}
	})
}
