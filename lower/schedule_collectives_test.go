package lower

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestGradientSumOverlapsTheGEMMsThatFollow(t *testing.T) {
	buffer := func(destination plan.StorageClass) *plan.Buffer {
		return &plan.Buffer{DType: graph.F32, Len: 1024, Class: destination}
	}
	reduce := func(name string, out, in *plan.Buffer) *plan.Step {
		return &plan.Step{Name: name, Work: &plan.Collective{Op: graph.AllReduce, In: in, Out: out}}
	}
	x, dy, dx := buffer(plan.Input), buffer(plan.Arena), buffer(plan.Arena)
	partDW, partDX, dh := buffer(plan.Arena), buffer(plan.Arena), buffer(plan.Arena)
	p := &plan.Plan{Steps: []*plan.Step{
		gemmStep("dy", dy, x, x), gemmStep("dx", partDX, dy, x), gemmStep("dw", partDW, dy, x),
		reduce("sum(dw)", buffer(plan.Output), partDW), reduce("sum(dx)", dx, partDX),
		gemmStep("dh", dh, dx, x), gemmStep("out", buffer(plan.Output), dh, x),
	}}
	p.Steps = urgentFirst(p.Steps)
	allocate(p, false)
	got := ""
	for _, s := range p.Steps {
		got += s.Name + " "
	}
	if want := "dy dx dw sum(dx) sum(dw) dh out "; got != want {
		t.Errorf("the order is %q, want %q", got, want)
	}
	if dh.Offset == partDW.Offset || dx.Offset == partDW.Offset {
		t.Errorf("a later step must wait for the memory that the gradient's sum reads:\n%v", p)
	}
	if p.ArenaBytes > 3*dy.Bytes() {
		t.Errorf("the arena holds more than three buffers:\n%v", p)
	}
}
