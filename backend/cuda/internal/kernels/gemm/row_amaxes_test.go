package gemm

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (b builder) rowAmax(x int) {
	magnitude := b.Apply(graph.Abs, b.Apply(graph.FiniteAbs, x))
	b.Store(plan.PerRow, b.ColumnVector(graph.F32), b.Add(plan.Instr{Kind: plan.RowMax, Args: []int{magnitude}}))
}

var withRowAmaxes = []pinned{
	{spec{batch: 2, m: 300, n: 520, k: 272, tail: "geglu_row_amax", fp8: "44", promote: 128}, 5, "128x256-together-cluster1x1x1"},
	{spec{m: 530, n: 331, k: 136, tail: "row_amaxes", transposeB: true}, 3, "128x128-turns-cluster1x1x1"},
	{spec{m: 100, n: 200, k: 600, tail: "row_amaxes"}, 24, "64x64-alone-cluster1x1x2"},
}

func TestRowAmaxesCompile(t *testing.T) {
	kerneltest.Compile(t, kerneltest.H100, recipes(pinnedTrials(t, kerneltest.H100, withRowAmaxes[:1]))...)
}

func TestRowAmaxes(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	checkWhole(t, rig, pinnedTrials(t, rig.GPU, withRowAmaxes))
}

func TestARowAmaxThatTheEpilogueUsesIsRefused(t *testing.T) {
	p := spec{m: 256, n: 256, k: 64, tail: "geglu_row_amax"}.gemm()
	p.Epilogue.Stores[0].Value = p.Epilogue.Reductions()[0]
	if _, err := Candidates(p, kerneltest.H100); err == nil || !strings.Contains(err.Error(), "reduces rows") {
		t.Errorf("got %v, want a refusal", err)
	}
}
