package portable

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/nvrtc"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

// These cards convert FP8 in hardware, as Hopper does, but take the portable kernels.
func TestFP8CompilesForAdaAndBlackwell(t *testing.T) {
	for _, arch := range []string{"sm_89", "sm_100", "sm_120"} {
		t.Run(arch, func(t *testing.T) {
			if err := nvrtc.Available(arch); err != nil && arch != "sm_89" {
				t.Skip(err)
			}
			gpu := kernel.GPU{Arch: arch, SMs: 128, SharedBytes: 99 << 10}
			kerneltest.Compile(t, gpu, cases(steps{"": eightBitSteps()["odd"]}).Recipes(t, gpu)...)
		})
	}
}
