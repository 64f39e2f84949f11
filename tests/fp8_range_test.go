package tests

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

// Rows and columns of every magnitude meet in one matmul, so no one order of the scales suits all results.
func TestFP8OverflowsOnlyWhereTheResultDoes(t *testing.T) {
	const side = 64
	magnitudes := list{1e38, 1e35, 1e25, 1, 1e-25, 1e-35}
	for name, scaling := range map[string]fusegraph.Scaling{"current": fusegraph.CurrentScaling, "MXFP8": fusegraph.MXFP8} {
		t.Run(name, func(t *testing.T) {
			eachDevice(t, func(t *testing.T, device fusegraph.Option) {
				left, right := make(list, side*side), make(list, side*side)
				for i := range left {
					left[i], right[i] = magnitudes[i/side%len(magnitudes)], magnitudes[i%side%len(magnitudes)]
				}
				n := newNet(G.Float32)
				y := must(G.Mul(n.input(left, side, side), n.input(right, side, side)))
				runOnce(t, n.ExprGraph, device, fusegraph.WithOutputs(y), fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8(), fusegraph.WithScaling(scaling))
				for i, got := range floats(t, y.Value()) {
					a, b := left[i], right[i]
					if want := float64(float32(side * a * b)); got != want && !(math.Abs(got/want-1) < 0.15) {
						t.Fatalf("%d times %g by %g is %g, want %g", side, a, b, got, want)
					}
				}
			})
		})
	}
}
