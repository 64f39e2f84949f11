package attention

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func mustRecipe(t testing.TB, a *plan.Attention, gpu arch.Arch) kernel.Recipe {
	t.Helper()
	r, err := Recipe(a, gpu)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func shape(t *testing.T, name string) plantest.Attention {
	t.Helper()
	for _, c := range slices.Concat(shapes, features, at.Benchmarks) {
		if c.Name == name {
			return c
		}
	}
	t.Fatalf("no shape is called %q", name)
	return plantest.Attention{}
}

func TestHopperKernelsCompileWithoutSpills(t *testing.T) {
	var recipes []kernel.Recipe
	for i, name := range []string{"A1", "A3", "A4", "B2", "packed", "capped", "dropout", "everything", "padded"} {
		elem := []graph.DType{graph.BF16, graph.F16}[i%2]
		recipes = append(recipes, mustRecipe(t, shape(t, name).Step(elem), kerneltest.H100))
	}
	for i, r := range recipes {
		if name := r.Launches[0].Name; name != "attention_hopper" {
			t.Errorf("case %d runs on %s", i, name)
		}
	}
	if !strings.Contains(kerneltest.SASS(t, kerneltest.Compile(t, kerneltest.H100, recipes...)[0]), "HGMMA") {
		t.Error("the kernel has no wgmma")
	}
}

func TestPortableKernelsCompileWithoutSpills(t *testing.T) {
	tf32 := shape(t, "B2").Step(graph.F32)
	tf32.TF32 = true
	var recipes []kernel.Recipe
	for _, a := range []*plan.Attention{
		tf32, shape(t, "B1").Step(graph.F32), shape(t, "A3").Step(graph.BF16),
		shape(t, "everything").Step(graph.F64), shape(t, "odd sizes").Step(graph.F16),
	} {
		recipes = append(recipes, mustRecipe(t, a, kerneltest.A100))
	}
	kerneltest.Compile(t, kerneltest.A100, recipes...)
}

func TestEveryHeadSizeFitsSharedMemory(t *testing.T) {
	small := arch.Of(8, 6, 28, 99<<10, false)
	for _, gpu := range []arch.Arch{small, kerneltest.H100} {
		for _, elem := range []graph.DType{graph.BF16, graph.F32, graph.F64} {
			for dim := 1; dim <= maxDim; dim++ {
				for _, valueDim := range []int{8, dim, maxDim} {
					a := plantest.Attention{Batch: 1, Heads: 2, Queries: 300, Dim: dim, ValueDim: valueDim, Left: 99}.Step(elem)
					l := mustRecipe(t, a, gpu).Launches[0]
					hopper := gpu.WGMMA && elem == graph.BF16 && dim%8 == 0 && valueDim%8 == 0
					if l.SharedBytes > gpu.SharedBytes || hopper != (l.Name == "attention_hopper") {
						t.Fatalf("%v on %s: %s with %d bytes", a, gpu.Name, l.Name, l.SharedBytes)
					}
				}
			}
		}
	}
}

func TestLayoutsThatTMACannotReadArePortable(t *testing.T) {
	for name, change := range map[string]func(*plan.Attention){
		"offset":    func(a *plan.Attention) { a.Out.Offset = 4 },
		"broadcast": func(a *plan.Attention) { a.K.Stride[0] = 0 },
		"reversed":  func(a *plan.Attention) { a.V.Offset, a.V.Stride[1] = 128, -64 },
	} {
		a := shape(t, "full").Step(graph.BF16)
		change(a)
		if got := mustRecipe(t, a, kerneltest.H100).Launches[0].Name; got != "attention_portable" {
			t.Errorf("%s: runs on %s", name, got)
		}
	}
}

func TestVariantsStartWithTheRecipe(t *testing.T) {
	a := shape(t, "two-sided").Step(graph.BF16)
	variants, names := Variants(a, kerneltest.H100), map[string]bool{}
	for _, v := range variants {
		names[v.Name] = true
	}
	if len(names) < 2 || len(names) != len(variants) {
		t.Fatalf("%d variants have %d names", len(variants), len(names))
	}
	if !reflect.DeepEqual(variants[0].Recipe, mustRecipe(t, a, kerneltest.H100)) {
		t.Errorf("the first variant, %s, is not the recipe", variants[0].Name)
	}
	if got := Variants(a, kerneltest.A100); got != nil {
		t.Errorf("the portable kernel has %d variants", len(got))
	}
}

func TestBadStepsAreRefused(t *testing.T) {
	for want, change := range map[string]func(*plan.Attention){
		"must be positive":        func(a *plan.Attention) { a.Keys = 0 },
		"at most 256":             func(a *plan.Attention) { a.ValueDim = 257 },
		"split the input":         func(a *plan.Attention) { a.Queries = 1 << 30 },
		"cannot share":            func(a *plan.Attention) { a.KVHeads = 2 },
		"one floating-point type": func(a *plan.Attention) { a.V.Buffer.DType = graph.F16 },
		"do not suit a batch":     func(a *plan.Attention) { a.Sequences = &plan.Sequences{Packed: true, Count: 3} },
		"lengths or offsets":      func(a *plan.Attention) { a.Sequences = &plan.Sequences{Count: 2, Queries: a.LSE, Keys: a.LSE} },
		"must be elementwise": func(a *plan.Attention) {
			a.Score = &plan.Score{Loop: plan.Loop{Compute: graph.F32, Instrs: []plan.Instr{{Kind: plan.Accumulator}, {Kind: plan.RowMax, Args: []int{0}}}}}
		},
		"computed in f32":     func(a *plan.Attention) { a.Compute = graph.F64 },
		"bias, sinks and LSE": func(a *plan.Attention) { a.LSE.DType = graph.BF16 },
	} {
		a := shape(t, "full").Step(graph.BF16)
		change(a)
		if _, err := Recipe(a, kerneltest.H100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

// The chosen tiles must follow the band: they may hold few hidden pairs, and
// no SM may get much more than its share of them.
func TestTilesWasteLittle(t *testing.T) {
	for name, most := range map[string]float64{"A1": 1.05, "A2": 1.15, "A2near": 1.2, "A3": 1.15, "A4": 1.55, "A5": 1.05} {
		a := shape(t, name).Step(graph.BF16)
		choice := ranked(a, kerneltest.H100)[0]
		done := choice.mostSteps(a, 0) * float64(choice.keys*consumerRows*choice.consumers*kerneltest.H100.SMs)
		if ratio := done / float64(at.Pairs(a)); ratio < 1 || ratio > most {
			t.Errorf("%s: %+v computes %.3f times the visible pairs, want 1 to %g", name, choice, ratio, most)
		}
	}
}
