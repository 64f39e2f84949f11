package skinny

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// padded is s's chain with padded rows in A, and in all else that its prologue touches.
func (s spec) padded() *plan.Chain {
	c, alignment := s.chain(), kerneltest.H100.Alignment()
	a := &c.GEMMs[0].A
	if c.Prologue != nil {
		plantest.Padded(c.Prologue, alignment)
	}
	a.Buffer.Padding = alignment.Padding(s.k, s.dtype())
	a.Buffer.Len, a.Rows = s.m*a.Buffer.Pitch, layout.Of(s.m, a.Buffer.Pitch)
	return c
}

func TestPaddingReachesNoResult(t *testing.T) {
	for _, s := range []spec{
		{m: 2, k: 1021, gemms: "203 residual", norm: "rms"}, {m: 3, k: 1026, gemms: "203 glu", norm: "layer"},
		{m: 19, k: 1023, gemms: "203 plain", norm: "rms"}, {m: 2, k: 1021, gemms: "203 plain"},
	} {
		t.Run(fmt.Sprintf("%dx%d %s", s.m, s.k, s.norm), func(t *testing.T) {
			c := s.padded()
			recipe := s.recipe(t, c, kerneltest.H100)
			if s.m == 3 {
				kerneltest.Compile(t, kerneltest.H100, recipe)
			}
			rig := kerneltest.OpenHopper(t)
			run(t, rig, c, s.recipe(t, c, rig.GPU), plantest.Random(c, 1).PoisonPadding())
		})
	}
}
