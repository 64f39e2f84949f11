package main

import (
	"io"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph"
)

// Guessing uniformly costs 3.3 nats a character.
func TestItLearnsWithAllThreeFusions(t *testing.T) {
	var out strings.Builder
	loss, err := train(&out, 400)
	if err != nil || !(loss < 0.3) {
		t.Errorf("loss %v, error %v:\n%s", loss, err, &out)
	}
	for _, fusion := range []string{"attention", "dual_gemm_glu", "residual_dropout_bias"} {
		if !strings.Contains(out.String(), fusion+": fused") {
			t.Errorf("%s did not fuse:\n%s", fusion, &out)
		}
	}
}

func TestFP8TrainsToWithinThreePercentOfBF16(t *testing.T) {
	device, steps := "auto", 400
	if os.Getenv("FUSEGRAPH_REQUIRE_GPU") == "1" {
		device, steps = "cuda", 1500
	}
	want, err := train(io.Discard, steps, fusegraph.WithDevice(device), fusegraph.WithPrecision(fusegraph.BF16))
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	loss, err := train(&out, steps, fusegraph.WithDevice(device), fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8())
	if t.Logf("loss %.4f, and %.4f in BF16", loss, want); err != nil || !(math.Abs(float64(loss/want)-1) <= 0.03) || !strings.Contains(out.String(), "in e5m2 and e4m3") {
		t.Errorf("error %v:\n%s", err, &out)
	}
}
