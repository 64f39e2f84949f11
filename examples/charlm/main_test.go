package main

import (
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph"
)

// Guessing uniformly costs 3.3 nats a character.
func TestItLearnsWithAllThreeFusions(t *testing.T) {
	var out strings.Builder
	loss, err := train(&out, 400, fusegraph.WithSeed(1))
	if err != nil || !(loss < 0.3) {
		t.Errorf("loss %v, error %v:\n%s", loss, err, &out)
	}
	for _, fusion := range []string{"attention", "dual_gemm_glu", "residual_dropout_bias"} {
		if !strings.Contains(out.String(), fusion+": fused") {
			t.Errorf("%s did not fuse:\n%s", fusion, &out)
		}
	}
}

// In a long run one dropout seed in eight ends 5% or more off the usual loss, in any precision. So medians are compared.
func TestFP8TrainsToWithinThreePercentOfBF16(t *testing.T) {
	device, steps, seeds := "auto", 400, 1
	if os.Getenv("FUSEGRAPH_REQUIRE_GPU") == "1" {
		device, steps, seeds = "cuda", 1500, 5
	}
	var out strings.Builder
	median := func(opts ...fusegraph.Option) float64 {
		losses := make([]float32, seeds)
		for i := range losses {
			var err error
			out.Reset()
			losses[i], err = train(&out, steps, append(opts, fusegraph.WithDevice(device), fusegraph.WithSeed(uint64(1+i)), fusegraph.WithDeterministic())...)
			if err != nil {
				t.Fatal(err)
			}
		}
		t.Logf("losses %.4f", losses)
		slices.Sort(losses)
		return float64(losses[seeds/2])
	}
	want := median(fusegraph.WithPrecision(fusegraph.BF16))
	loss := median(fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8())
	if t.Logf("loss %.4f, and %.4f in BF16", loss, want); !(math.Abs(loss/want-1) <= 0.03) || !strings.Contains(out.String(), "in e5m2 and e4m3") {
		t.Errorf("the last run:\n%s", &out)
	}
}
