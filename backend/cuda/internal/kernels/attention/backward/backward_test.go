package backward

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func TestHopperKernelsCompileWithoutSpills(t *testing.T) {
	var recipes []kernel.Recipe
	add := func(c plantest.Attention, elem graph.DType, deterministic bool) {
		g := c.Grad(elem)
		g.Deterministic = deterministic
		recipes = append(recipes, families.MustRecipe(t, g, kerneltest.H100))
	}
	add(plantest.Attention{Batch: 4, Heads: 32, KVHeads: 8, Queries: 8192, Dim: 128, Left: 1023}, graph.BF16, false)
	add(plantest.Attention{Batch: 8, Heads: 12, Queries: 8000, Dim: 64, Left: 70, Right: 70}, graph.F16, false)
	add(plantest.Attention{Batch: 1, Heads: 8, KVHeads: 1, Queries: 1000, Dim: 256, Left: plantest.Open, Layout: plantest.PackedQKV}, graph.BF16, true)
	add(plantest.Attention{Batch: 2, Heads: 16, KVHeads: 4, Queries: 4001, Dim: 128, Left: 777, Bias: plantest.SharedBias, Dropout: 0.1, RunTimeScale: true}, graph.BF16, false)
	add(plantest.Attention{Batch: 2, Heads: 8, KVHeads: 2, Queries: 1024, Keys: 2047, Dim: 128, Right: 1023, Dropout: 0.1, FirstKey: 1}, graph.BF16, false)
	add(plantest.Attention{Batch: 1, Heads: 8, Queries: 9000, Dim: 128, Left: 4095, Sequences: 7, Score: plantest.Softcap}, graph.BF16, true)
	add(plantest.Attention{Batch: 8, Heads: 8, Queries: 512, Dim: 128, Left: plantest.Open, Padded: true}, graph.BF16, false)
	recipes = append(recipes, families.MustRecipe(t, plantest.WithDBias(plantest.Attention{Batch: 4, Heads: 6, Queries: 500, Dim: 64, Left: plantest.Open, Right: plantest.Open, Bias: plantest.SharedBias}.Grad(graph.BF16)), kerneltest.H100))
	binaries := kerneltest.Compile(t, kerneltest.H100, recipes...)
	if !strings.Contains(kerneltest.SASS(t, binaries[1]), "HGMMA") {
		t.Error("the main kernel has no HGMMA instruction")
	}
}

func TestPortableKernelsCompile(t *testing.T) {
	c := plantest.Attention{Batch: 2, Heads: 4, KVHeads: 2, Queries: 99, Dim: 24, Left: 50, Bias: plantest.FullBias, Dropout: 0.1, Layout: plantest.Unaligned, Padded: true, Score: plantest.Softcap}
	var recipes []kernel.Recipe
	for _, elem := range []graph.DType{graph.BF16, graph.F32, graph.F64} {
		recipes = append(recipes, families.MustRecipe(t, plantest.WithDBias(c.Grad(elem)), kerneltest.A100))
	}
	kerneltest.Compile(t, kerneltest.A100, recipes...)
}

func TestEveryHeadSizeFitsSharedMemory(t *testing.T) {
	smallest := arch.Of(8, 6, 28, 99<<10, false)
	sizes := []int{1, 8, 64, 72, 128, 136, 192, 255, 256}
	for _, gpu := range []arch.Arch{kerneltest.H100, smallest} {
		for _, elem := range []graph.DType{graph.BF16, graph.F32, graph.F64} {
			for i := range len(sizes) * len(sizes) {
				c := plantest.Attention{Batch: 1, Heads: 1, Queries: 500, Dim: sizes[i/len(sizes)], ValueDim: sizes[i%len(sizes)], Left: plantest.Open}
				for _, l := range families.MustRecipe(t, c.Grad(elem), gpu).Launches {
					if l.SharedBytes > gpu.SharedBytes {
						t.Errorf("%s, %v, sizes %d and %d: %s takes %d bytes of %d", gpu.Name, elem, c.Dim, c.ValueDim, l.Name, l.SharedBytes, gpu.SharedBytes)
					}
				}
			}
		}
	}
}

func TestPathFollowsTypeAndLayout(t *testing.T) {
	c := plantest.Attention{Batch: 1, Heads: 2, Queries: 256, Dim: 64, Left: plantest.Open}
	shifted, empty := c.Grad(graph.BF16), c.Grad(graph.BF16)
	shifted.DK.Offset, empty.Lo = 4, 1
	for _, tc := range []struct {
		name    string
		step    *plan.AttentionGrad
		refusal string
	}{
		{"f16", c.Grad(graph.F16), ""},
		{"f32", c.Grad(graph.F32), "not bf16 or f16"},
		{"an unaligned result", shifted, "16-byte boundaries"},
		{"an empty band", empty, "no query sees"},
	} {
		if name := mainKernel(families.MustRecipe(t, tc.step, kerneltest.H100)); strings.Contains(name, "hopper") != (tc.refusal == "") {
			t.Errorf("%s runs on %s", tc.name, name)
		}
		if _, err := Candidates(tc.step, kerneltest.H100); err != nil && !strings.Contains(err.Error(), tc.refusal) {
			t.Errorf("%s: got %v, want a refusal with %q", tc.name, err, tc.refusal)
		}
	}
}

func TestScratchIsLinearInLength(t *testing.T) {
	scratch := func(length int) int {
		return families.MustRecipe(t, plantest.Attention{Batch: 2, Heads: 8, Queries: length, Dim: 128, Left: plantest.Open}.Grad(graph.BF16), kerneltest.H100).Scratch
	}
	if short, long := scratch(4096), scratch(16*4096); long > 16*short {
		t.Errorf("16 times the length takes %d bytes, from %d", long, short)
	}
}

func TestTilingSuitsTheShape(t *testing.T) {
	best := func(c plantest.Attention) (tiling, problem) {
		p := problemOf(c.Grad(graph.BF16))
		all, err := Candidates(p.AttentionGrad, kerneltest.H100)
		if err != nil {
			t.Fatal(err)
		}
		choices := tilings(p, kerneltest.H100)
		return choices[slices.IndexFunc(choices, func(t tiling) bool { return t.name() == all[0].Variant })], p
	}
	if choice, _ := best(plantest.Attention{Batch: 8, Heads: 32, KVHeads: 8, Queries: 4096, Dim: 128, Left: 500}); choice.jobHeads != 4 {
		t.Errorf("with jobs to spare, a job takes %d heads of a group of 4", choice.jobHeads)
	}
	if choice, p := best(plantest.Attention{Batch: 1, Heads: 32, KVHeads: 1, Queries: 2048, Dim: 128, Left: plantest.Open}); choice.jobs(p) < 128 {
		t.Errorf("one KV head gives only %d jobs", choice.jobs(p))
	}
	if choice, p := best(plantest.Attention{Batch: 8, Heads: 8, Queries: 4096, Dim: 64, Left: 100, Right: 20}); choice.steps(p, 5)*choice.queryTile != 256 {
		t.Errorf("%+v visits %d tiles for the 248 queries that see a key tile", choice, choice.steps(p, 5))
	}
}

func TestShortSequencesRunInSections(t *testing.T) {
	order := func(batch, length int) tiling {
		p := problemOf(plantest.Attention{Batch: batch, Heads: 10, Queries: length, Dim: 64, Left: plantest.Open}.Grad(graph.BF16))
		return tilings(p, kerneltest.H100)[0]
	}
	if got := order(20, 900); got.run != 1 || got.section >= 200 || got.ascending {
		t.Errorf("many short sequences get %+v", got)
	}
	if got := order(20, 9000); got.run == 1 || got.section != 200 {
		t.Errorf("long sequences get %+v", got)
	}
	if got := order(2, 500); !got.ascending {
		t.Errorf("one wave of jobs gets %+v", got)
	}
}

func TestBadStepsAreRefused(t *testing.T) {
	for want, spoil := range map[string]func(*plan.AttentionGrad){
		"LSE":         func(g *plan.AttentionGrad) { g.LSE = nil },
		"the type of": func(g *plan.AttentionGrad) { g.DV.Buffer.DType = graph.F32 },
		"at most 256": func(g *plan.AttentionGrad) { g.Dim = 264 },
	} {
		g := plantest.Attention{Batch: 1, Heads: 1, Queries: 8, Dim: 8}.Grad(graph.BF16)
		spoil(g)
		if _, err := families.Recipe(g, kerneltest.H100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about %q", err, want)
		}
	}
}
