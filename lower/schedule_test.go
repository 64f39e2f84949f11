package lower

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func gemmStep(name string, out, a, b *plan.Buffer) *plan.Step {
	p := &plan.GEMM{Epilogue: plan.Loop{Stores: []plan.Store{{View: plan.View{Buffer: out}}}}}
	p.A.Buffer, p.B.Buffer = a, b
	return &plan.Step{Name: name, Work: p}
}

func TestWeightGradientRunsBeforeThePeakIfItCan(t *testing.T) {
	for name, c := range map[string]struct {
		bytes     int
		needsPeak bool
		want      string
	}{
		"large activation":       {minHoisted, false, "h dy dw dh dx "},
		"small activation":       {minHoisted / 2, false, "h dy dh dw dx "},
		"needs the peak's value": {minHoisted, true, "h dy dh dw dx "},
	} {
		buffer := func(destination plan.StorageClass) *plan.Buffer {
			return &plan.Buffer{DType: graph.Bool, Len: c.bytes, Class: destination}
		}
		x, h, dy, dh := buffer(plan.Input), buffer(plan.Arena), buffer(plan.Arena), buffer(plan.Arena)
		seed := map[bool]*plan.Buffer{false: dy, true: dh}[c.needsPeak]
		got := ""
		for _, s := range hoist([]*plan.Step{
			gemmStep("h", h, x, x), gemmStep("dy", dy, h, x), gemmStep("dh", dh, dy, x),
			gemmStep("dw", buffer(plan.Output), h, seed), gemmStep("dx", buffer(plan.Output), dh, dy),
		}) {
			got += s.Name + " "
		}
		if got != c.want {
			t.Errorf("%s: the order is %q, want %q", name, got, c.want)
		}
	}
}
