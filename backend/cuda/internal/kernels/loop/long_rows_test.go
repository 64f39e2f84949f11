package loop

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

func TestOnlyRowsThatCrowdL2TakeAnSMEach(t *testing.T) {
	for cols, want := range map[int]bool{8192: false, 50_304: false, 128_256: true, 400_000: false} {
		l, gpu := softmax(2048, cols, bf16), kerneltest.H100
		if got := exclusiveBytes(l, rowShape(l, packWidth(l), gpu), packWidth(l), gpu) > gpu.SharedBytes/2; got != want {
			t.Errorf("%d columns: got %t", cols, got)
		}
	}
}
