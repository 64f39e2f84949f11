package main

import (
	"strings"
	"testing"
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
