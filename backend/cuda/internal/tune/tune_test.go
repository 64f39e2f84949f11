package tune

import (
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func gemmFP8(a graph.DType, promote int) *plan.GEMM {
	p := plantest.DenseMatMul(graph.BF16, 256, 256, 1024)
	p.A.Buffer.DType, p.B.Buffer.DType, p.Promote = a, graph.E4M3, promote
	p.B.Rows, p.B.Cols = layout.Layout{{Size: p.K, Stride: 1}}, layout.Layout{{Size: p.N, Stride: p.K}}
	return p
}

// timed lists the choices that the tuner times for w.
func timed(t *testing.T, w plan.Work, gpu arch.Arch) []kernels.Choice {
	t.Helper()
	all, err := kernels.Choices(w, gpu)
	if err != nil {
		t.Fatal(err)
	}
	return worthTiming(all)
}

func library(c kernels.Choice) bool { return c.Family == kernels.Library }

func TestKeysTellFP8GEMMsApart(t *testing.T) {
	blocks, seen := gemmFP8(graph.E4M3, 128), map[string]bool{}
	blocks.A.Scales = &plan.Matrix{View: plan.Dense(&plan.Buffer{DType: graph.E8M0}, blocks.M, blocks.K/plan.Block)}
	for _, p := range []*plan.GEMM{
		gemmFP8(graph.E4M3, 128), gemmFP8(graph.E5M2, 128), gemmFP8(graph.E4M3, 0), gemmFP8(graph.E4M3, 512), blocks,
	} {
		key, _ := keyOf(p)
		all := timed(t, p, kerneltest.H100)
		if seen[key] || len(all) < 2 || slices.ContainsFunc(all, library) {
			t.Errorf("%q is taken, or its %d choices are too few or include cuBLASLt", key, len(all))
		}
		seen[key] = true
	}
}

func TestKeys(t *testing.T) {
	key := func(w plan.Work) string {
		k, _ := keyOf(w)
		return k
	}
	base := key(plantest.DenseMatMul(graph.BF16, 3000, 256, 512))
	if got := key(plantest.DenseMatMul(graph.BF16, 3072, 256, 512)); got != base {
		t.Errorf("close sizes have the keys %q and %q", base, got)
	}
	for _, other := range []*plan.GEMM{
		plantest.DenseMatMul(graph.BF16, 3073, 256, 512), plantest.DenseMatMul(graph.BF16, 3000, 264, 512), plantest.DenseMatMul(graph.BF16, 3000, 256, 520),
		plantest.DenseMatMul(graph.F16, 3000, 256, 512), plantest.DenseMatMul(graph.BF16, 3000, 256, 512, graph.Tanh),
	} {
		if key(other) == base {
			t.Errorf("%v shares the key %q", other, base)
		}
	}
	for n, want := range map[int]int{0: 0, 1: 32, 32: 32, 33: 64, 100: 128, 513: 576, 8000: 8192, 8192: 8192, -1023: -1024} {
		if got := bucket(n); got != want {
			t.Errorf("bucket(%d) = %d, want %d", n, got, want)
		}
	}
}

func TestDifference(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	if d := difference([]float64{nan, inf, 3}, []float64{nan, inf, 4}); d != 0.25 {
		t.Errorf("got %v, want 0.25", d)
	}
	for _, pair := range [][2]float64{{nan, 1}, {1, nan}, {inf, -inf}, {1, inf}, {nan, inf}, {1, 0}} {
		if d := difference(pair[:1], pair[1:]); d != inf {
			t.Errorf("%v: got %v, want +Inf", pair, d)
		}
	}
}

func TestLibraryRunsOnlyPlainGEMMs(t *testing.T) {
	plain := timed(t, plantest.DenseMatMul(graph.BF16, 512, 512, 512), kerneltest.H100)
	fused := timed(t, plantest.DenseMatMul(graph.BF16, 512, 512, 512, graph.Tanh), kerneltest.H100)
	if len(fused) < 2 || len(plain) < 2 || !slices.ContainsFunc(plain, library) || slices.ContainsFunc(fused, library) {
		t.Errorf("%d choices for a plain GEMM and %d for a fused one; only the first should include cuBLASLt", len(plain), len(fused))
	}
}

func TestDecodingIsNotTuned(t *testing.T) {
	a := plantest.Attention{Batch: 2, Heads: 4, KVHeads: 2, Queries: 1, Keys: 700, Dim: 64, ValueDim: 64}.Step(graph.BF16)
	if got := timed(t, a, kerneltest.H100); got != nil {
		t.Errorf("the tuner would time %v", got)
	}
}

func TestFastestMustBeatTheDefaultByTheMargin(t *testing.T) {
	for _, c := range []struct {
		times []time.Duration
		want  int
	}{
		{[]time.Duration{1000, 995, 1200}, 0}, {[]time.Duration{1000, 900, 0, 800, 850}, 3}, {[]time.Duration{0, 1000, 995}, 1},
	} {
		if got := fastest(c.times); got != c.want {
			t.Errorf("of %v the fastest is number %d, want %d", c.times, got, c.want)
		}
	}
}

func TestTunedChoiceIsReused(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	path := filepath.Join(t.TempDir(), fileName)
	var j journal
	// Each call stands for a process of its own.
	choose := func(tune bool, m int) (kernels.Choice, bool) {
		j.Reset()
		tuner, p := &Tuner{store: openStore(path, t.Errorf)}, plantest.DenseMatMul(graph.BF16, m, 512, 1024)
		if tune {
			if err := tuner.Tune(rig.Card, p, j.report); err != nil {
				t.Fatal(err)
			}
		}
		return tuner.Stored(rig.Card.Name, rig.Card.Arch, p, timed(t, p, rig.Card.Arch))
	}
	if c, ok := choose(false, 1000); ok {
		t.Errorf("chose %v without tuning", c)
	}
	tuned, ok := choose(true, 1000)
	t.Log(j.String())
	if !ok || !strings.Contains(j.String(), "cublaslt") || strings.Contains(j.String(), "rejected") {
		t.Fatalf("tuning gave %v", tuned)
	}
	for _, tune := range []bool{false, true} {
		if c, ok := choose(tune, 1020); !ok || c.Variant != tuned.Variant || j.Len() != 0 {
			t.Errorf("a later process chose %v, want %v, and reported %q", c, tuned, j.String())
		}
	}
}

func TestAttentionVariantsAgree(t *testing.T) {
	variantsAgree(t, plantest.Attention{
		Batch: 2, Heads: 4, KVHeads: 2, Queries: 700, Keys: 700, Dim: 64, ValueDim: 64, Left: 200, LSE: true,
	}.Step(graph.BF16))
}

func TestFP8VariantsAgree(t *testing.T) {
	variantsAgree(t, gemmFP8(graph.E5M2, plan.DefaultPromote))
}

// Our kernel takes this GEMM through scratch memory.
func TestTF32VariantsAgree(t *testing.T) {
	p := plantest.DenseMatMul(graph.F32, 256, 512, 1024)
	p.TF32, p.A.Rows, p.A.Cols = true, layout.Layout{{Size: p.M, Stride: 1}}, layout.Layout{{Size: p.K, Stride: p.M}}
	variantsAgree(t, p)
}

func variantsAgree(t *testing.T, w plan.Work) {
	t.Helper()
	rig := kerneltest.OpenHopper(t)
	var j journal
	tuner := &Tuner{store: openStore("", t.Logf)}
	if err := tuner.Tune(rig.Card, w, j.report); err != nil {
		t.Fatal(err)
	}
	t.Log(j.String())
	if c, ok := tuner.Stored(rig.Card.Name, rig.Card.Arch, w, timed(t, w, rig.Card.Arch)); !ok || strings.Contains(j.String(), "rejected") {
		t.Errorf("tuning gave %v", c)
	}
}

func TestWrongChoiceIsRejected(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	p := plantest.DenseMatMul(graph.BF16, 1024, 1024, 4096)
	short := *p // skips most of the sum, and so is both wrong and fast
	short.K = 64
	idle := kernel.Candidate{Recipe: func(string) (kernel.Recipe, error) {
		return kernel.Recipe{Launches: []kernel.Launch{{Name: "idle", Source: `extern "C" __global__ void idle() {}`}}}, nil
	}}
	all := []kernels.Choice{timed(t, p, rig.GPU)[0], slices.DeleteFunc(timed(t, &short, rig.GPU), library)[0], {Family: "idle", Candidate: idle}}
	var j journal
	times, err := Time(rig.Card, p, all, j.report)
	if err != nil || times[0] <= 0 || times[1] != 0 || times[2] != 0 || strings.Count(j.String(), "rejected") != 2 {
		t.Errorf("got the times %v and %v, and the report:\n%s", times, err, j.String())
	}
}
