package tune

import (
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/gemm"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func product(d graph.DType, m, n, k int) *plan.GEMM {
	id := 0
	dense := func(rows, cols int) plan.View {
		id++
		return plan.Dense(&plan.Buffer{ID: id, DType: d, Len: rows * cols}, rows, cols)
	}
	return &plan.GEMM{
		Batch: 1, M: m, N: n, K: k, A: plan.Matrix{View: dense(m, k)}, B: plan.Matrix{View: dense(k, n)},
		Epilogue: plan.Loop{
			Rows: m, Cols: n, Compute: graph.F32,
			Instrs: []plan.Instr{{Kind: plan.Accumulator}}, Stores: []plan.Store{{View: dense(m, n)}},
		},
	}
}

// applying adds an op to p's epilogue.
func applying(op graph.Op, p *plan.GEMM) *plan.GEMM {
	p.Epilogue.Instrs = append(p.Epilogue.Instrs, plan.Instr{Kind: plan.Apply, Op: op, Args: []int{0}})
	p.Epilogue.Stores[0].Value = 1
	return p
}

func productFP8(a graph.DType, promote int) *plan.GEMM {
	p := product(graph.BF16, 256, 256, 1024)
	p.A.Buffer.DType, p.B.Buffer.DType, p.Promote = a, graph.E4M3, promote
	p.B.Rows, p.B.Cols = layout.Layout{{Size: p.K, Stride: 1}}, layout.Layout{{Size: p.N, Stride: p.K}}
	return p
}

func TestKeysTellFP8ProductsApart(t *testing.T) {
	blocks, seen := productFP8(graph.E4M3, 128), map[string]bool{}
	blocks.ScaleA = &plan.Matrix{View: plan.Dense(&plan.Buffer{DType: graph.E8M0}, blocks.M, blocks.K/plan.Block)}
	for _, p := range []*plan.GEMM{
		productFP8(graph.E4M3, 128), productFP8(graph.E5M2, 128), productFP8(graph.E4M3, 0), productFP8(graph.E4M3, 512), blocks,
	} {
		key, _ := keyOf(p)
		all := choices(p, kerneltest.H100)
		if seen[key] || len(all) < 2 || slices.ContainsFunc(all, func(c Choice) bool { return c.Call != nil }) {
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
	base := key(product(graph.BF16, 3000, 256, 512))
	if got := key(product(graph.BF16, 3072, 256, 512)); got != base {
		t.Errorf("close sizes have the keys %q and %q", base, got)
	}
	for _, other := range []*plan.GEMM{
		product(graph.BF16, 3073, 256, 512), product(graph.BF16, 3000, 264, 512), product(graph.BF16, 3000, 256, 520),
		product(graph.F16, 3000, 256, 512), applying(graph.Tanh, product(graph.BF16, 3000, 256, 512)),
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

func TestLibraryRunsOnlyPlainProducts(t *testing.T) {
	library := func(c Choice) bool { return c.Call != nil }
	plain := choices(product(graph.BF16, 512, 512, 512), kerneltest.H100)
	fused := choices(applying(graph.Tanh, product(graph.BF16, 512, 512, 512)), kerneltest.H100)
	if len(fused) < 2 || len(plain) < 2 || !slices.ContainsFunc(plain, library) || slices.ContainsFunc(fused, library) {
		t.Errorf("%d choices for a plain product and %d for a fused one; only the first should include cuBLASLt", len(plain), len(fused))
	}
}

func TestTunedChoiceIsReused(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	path := filepath.Join(t.TempDir(), fileName)
	var j journal
	choose := func(report reporter, m int) (c *Choice) {
		j.Reset()
		tuner := &tuner{store: openStore(path, t.Errorf)}
		rig.Do(func() (err error) {
			c, err = tuner.choose(rig.Card, product(graph.BF16, m, 512, 1024), report)
			return err
		})
		return c
	}
	if c := choose(nil, 1000); c != nil {
		t.Errorf("chose %s without tuning", c.Name)
	}
	tuned := choose(j.report, 1000)
	t.Log(j.String())
	if tuned == nil || !strings.Contains(j.String(), libraryName) || strings.Contains(j.String(), "rejected") {
		t.Fatalf("tuning gave %v", tuned)
	}
	for _, report := range []reporter{nil, j.report} {
		if c := choose(report, 1020); c == nil || c.Name != tuned.Name || j.Len() != 0 {
			t.Errorf("a later process chose %v, want %s, and reported %q", c, tuned.Name, j.String())
		}
	}
}

func TestAttentionVariantsAgree(t *testing.T) {
	variantsAgree(t, attentiontest.Case{
		Batch: 2, Heads: 4, KVHeads: 2, Queries: 700, Keys: 700, Dim: 64, ValueDim: 64, Left: 200, LSE: true,
	}.Step(graph.BF16))
}

func TestFP8VariantsAgree(t *testing.T) {
	variantsAgree(t, productFP8(graph.E5M2, plan.DefaultPromote))
}

// Our kernel takes this product through scratch memory.
func TestTF32VariantsAgree(t *testing.T) {
	p := product(graph.F32, 256, 512, 1024)
	p.TF32, p.A.Rows, p.A.Cols = true, layout.Layout{{Size: p.M, Stride: 1}}, layout.Layout{{Size: p.K, Stride: p.M}}
	variantsAgree(t, p)
}

func variantsAgree(t *testing.T, w plan.Work) {
	t.Helper()
	rig := kerneltest.OpenHopper(t)
	var j journal
	rig.Do(func() error {
		c, err := (&tuner{store: openStore("", t.Logf)}).choose(rig.Card, w, j.report)
		if t.Log(j.String()); err == nil && (c == nil || strings.Contains(j.String(), "rejected")) {
			t.Errorf("tuning gave %v", c)
		}
		return err
	})
}

func TestWrongChoiceIsRejected(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	p := product(graph.BF16, 1024, 1024, 4096)
	short := *p // skips most of the sum, and so is both wrong and fast
	short.K = 64
	idle := kernel.Recipe{Launches: []kernel.Launch{{Name: "idle", Source: `extern "C" __global__ void idle() {}`}}}
	all := []Choice{
		choices(p, rig.GPU)[0],
		{Variant: gemm.Variants(&short, rig.GPU)[0]},
		{Variant: kernel.Variant{Name: "idle", Recipe: idle}},
	}
	var j journal
	rig.Do(func() error {
		best, _, err := race(rig.Card, p, all, j.report)
		if err == nil && (best != &all[0] || strings.Count(j.String(), "rejected") != 2) {
			t.Errorf("chose %s, and reported:\n%s", best.Name, j.String())
		}
		return err
	})
}
