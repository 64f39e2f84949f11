package gemm

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// normalized GEMMs take each schedule, with rows in one tile and in several, and blocks that have one turn or many.
var normalized = []pinned{
	{spec{m: 1300, n: 520, k: 136, tail: "layer_norm"}, 11, "128x128-turns-cluster1x1x1"},
	{spec{batch: 2, m: 530, n: 600, k: 200, tail: "layer_norm_saving"}, 11, "128x192-together-cluster2x1x1"},
	{spec{m: 100, n: 330, k: 600, tail: "rms_norm_saving", f16: true}, 24, "64x64-alone-cluster1x1x2"},
	{spec{m: 400, n: 200, k: 72, tail: "rms_norm_saving", transposeB: true}, 2, "128x256-together-cluster1x1x1"},
}

func TestNormsCompile(t *testing.T) {
	kerneltest.Compile(t, kerneltest.H100, recipes(pinnedTrials(t, kerneltest.H100, normalized[:3]))...)
}

func TestNorms(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	checkWhole(t, rig, pinnedTrials(t, rig.GPU, normalized))
}

func TestOtherReductionsAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		want  string
		spoil func(b builder)
	}{
		"a maximum":    {"not as a norm does", func(b builder) { b.Instrs[b.Reductions()[0]].Kind = plan.RowMax }},
		"another mean": {"not as a norm does", func(b builder) { b.Instrs[b.Instrs[b.Instrs[b.Reductions()[1]].Args[0]].Args[0]].Op = graph.Add }},
		"accumulators": {"another matrix", func(b builder) { b.result(0) }},
	} {
		p := spec{m: 256, n: 256, k: 64, tail: "plain"}.gemm()
		b := builder{Builder: plantest.Loop(p.M, p.N, graph.F32), gemm: p, dtype: graph.BF16}
		tails["layer_norm"](b)
		c.spoil(b)
		p.Epilogue = b.Loop
		if _, err := Candidates(p, kerneltest.H100); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want an error with %q", name, err, c.want)
		}
	}
}

func TestASmallGEMMSpreadsItsNormOverTheCard(t *testing.T) {
	for _, k := range []int{256, 1024} {
		p := newTrial(t, spec{m: 2048, n: 256, k: k, tail: "rms_norm_saving"}, kerneltest.H100).problem
		if c := p.best(); p.blocks(c) < p.gpu.SMs/2 || p.cycles(c) > SeparateNormCycles(p.GEMM, p.gpu) {
			t.Errorf("k=%d: got %v on %d blocks, want most of the card and the norm in the epilogue", k, c, p.blocks(c))
		}
	}
}
