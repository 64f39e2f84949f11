package portable

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/nvrtc"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

// These cards convert FP8 in hardware, as Hopper does, but take the portable kernels.
func TestFP8CompilesForAdaAndBlackwell(t *testing.T) {
	for _, name := range []string{"sm_89", "sm_100", "sm_120"} {
		t.Run(name, func(t *testing.T) {
			if err := nvrtc.Available(name); err != nil && name != "sm_89" {
				t.Skip(err)
			}
			gpu, _ := arch.Named(name)
			kerneltest.Compile(t, gpu, cases(steps{"": eightBitSteps()["odd"]}).Recipes(t, gpu)...)
		})
	}
}
