package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/rankstest"
)

func TestLaterBatchesThatDiffer(t *testing.T) {
	rankstest.Run(t, 2, func(rank int) {
		for _, resident := range []bool{false, true} {
			n := newNet(tensor.Float32)
			x, w := n.input(list{1, 2}, 1, 2), n.input(list{1}, 2, 4)
			y := must(G.Sum(must(G.Mul(x, w))))
			opts := []fusegraph.Option{twoRanks, fusegraph.WithSharding(x), fusegraph.WithSharding(w, "", "x")}
			if resident {
				opts = append(opts, fusegraph.WithResident(x))
			}
			m := runOnce(t, n.ExprGraph, opts...)
			refill := func(first float32) error {
				x.Value().Data().([]float32)[0] = first
				check(t, m.Upload())
				return m.RunAll()
			}
			wantError(t, refill(float32(5+rank)), "different values in input")
			wantError(t, m.RunAll(), "different values in input")
			check(t, refill(5))
			if got := floats(t, y.Value())[0]; got != 28 {
				t.Errorf("got %v, want 28", got)
			}
		}
	})
}
