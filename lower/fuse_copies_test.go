package lower

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// obliging is a target that takes every fusion.
type obliging struct{ plan.Target }

func (obliging) Traits() plan.Traits     { return plan.Traits{Joins: true} }
func (obliging) CanFuse(plan.Work) error { return nil }

func TestLastingCopiesOfWeightsGoFirstAndKeepTheirOrder(t *testing.T) {
	buffer := func(class plan.StorageClass, n int) plan.View {
		return plan.Dense(&plan.Buffer{DType: graph.F32, Len: n, Class: class, Resident: class == plan.Input}, 1, n)
	}
	load := func(v plan.View) plan.Instr { return plan.Instr{Kind: plan.Load, View: v} }
	step := func(name string, in plan.Instr, to plan.View) *plan.Step {
		return &plan.Step{Name: name, Work: plan.Fill(1, 8, graph.F32, in, to)}
	}
	var forward, backward []*plan.Step
	for range minAlike {
		wide, brief := buffer(plan.Arena, 8), buffer(plan.Arena, 8)
		forward = append(forward, step("fill", plan.Instr{Kind: plan.Const}, wide), step("copy", load(buffer(plan.Input, 8)), wide),
			step("brief", load(buffer(plan.Input, 8)), brief), step("use", load(brief), buffer(plan.Output, 8)))
		backward = append(backward, step("back", load(wide), buffer(plan.Output, 8)))
	}
	steps := append(append(forward, step("peak", plan.Instr{Kind: plan.Const}, buffer(plan.Arena, 1000))), backward...)
	got := lists.Join(copyFirst(steps, obliging{}), " ", func(s *plan.Step) string { return s.Name })
	if want := "fill copy brief use brief use brief use peak back back back"; got != want {
		t.Errorf("got the steps %q, want %q", got, want)
	}
}
