package lower

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestACellFollowsOnlyOneThatHasReadTheSameWeights(t *testing.T) {
	var steps []*plan.Step
	var cells []*plan.Cell
	weights := bareCell(2, 2, 2, graph.F32).GEMM.B
	add := func(after *plan.Cell) *plan.Cell {
		c := bareCell(2, 2, 2, graph.F32)
		if c.GEMM.B = weights; after != nil {
			c.GEMM.A.View = after.GEMM.Epilogue.Stores[0].View
		}
		steps, cells = append(steps, &plan.Step{Work: c}), append(cells, c)
		return c
	}
	second := add(add(nil))
	add(nil)
	steps = append(steps, &plan.Step{Work: plan.Fill(2, 2, graph.F32, plan.Instr{Kind: plan.Const}, weights.View)})
	add(add(second))
	markFollowers(steps)
	for i, c := range cells {
		if want := slices.Contains([]int{1, 4}, i); c.Follows != want {
			t.Errorf("cell %d follows: %t, want %t", i, c.Follows, want)
		}
	}
}
