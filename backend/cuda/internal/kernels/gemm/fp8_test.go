package gemm

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// awkwardFP8 GEMMs take every pair of formats, kind of promotion and layout of scales.
var awkwardFP8 = []spec{
	{m: 515, n: 336, k: 520, tail: "geglu_quantized", fp8: "44", promote: 128},
	{m: 520, n: 784, k: 328, tail: "amax", fp8: "54", promote: 128},
	{batch: 3, m: 270, n: 264, k: 300, tail: "dropout", fp8: "45", promote: 128},
	{batch: 2, m: 384, n: 384, k: 200, tail: "rope", fp8: "55", promote: 64},
	{batch: 2, m: 260, n: 392, k: 136, tail: "residual", fp8: "44", promote: 32, sharedB: true, f16: true},
	{m: 300, n: 264, k: 700, tail: "swiglu", fp8: "44", promote: 128},
	{m: 50, n: 56, k: 2100, tail: "amax", fp8: "44", promote: 128},
	{m: 16, n: 1000, k: 1100, tail: "geglu_amax", fp8: "44", promote: 128},
	{m: 330, n: 392, k: 400, tail: "gate_gradient", fp8: "54", promote: 128},
	{m: 333, n: 394, k: 900, tail: "wide", fp8: "44", promote: 256},
	{m: 200, n: 200, k: 1000, tail: "geglu", fp8: "44", promote: 384},
	{m: 390, n: 400, k: 400, tail: "geglu_quantized", fp8: "44"},
	{m: 515, n: 336, k: 520, tail: "geglu", fp8: "44", promote: 128, lines: true},
	{batch: 3, m: 270, n: 264, k: 300, tail: "dropout", fp8: "44", promote: 128, lines: true},
	{m: 50, n: 56, k: 2100, tail: "amax_finite", fp8: "54", promote: 128, lines: true},
	{m: 400, n: 328, k: 640, tail: "geglu", fp8: "44", blocks: true},
	{batch: 2, m: 270, n: 264, k: 160, tail: "dropout", fp8: "54", blocks: true, transposeA: true},
	{m: 40, n: 56, k: 1152, tail: "wide", fp8: "45", blocks: true, transposeB: true},
}

// workloadsFP8 are the dual GEMMs of the benchmark, then the GEMMs of a large layer.
var workloadsFP8 = func() []spec {
	all := []spec{
		{m: 8192, k: 4096, n: 14336, tail: "geglu_quantized"},
		{m: 4096, k: 2304, n: 9216, tail: "geglu_quantized"},
		{m: 16384, k: 768, n: 1152, tail: "geglu_quantized"},
		{m: 16, k: 4096, n: 14336, tail: "geglu_quantized"},
		{m: 8192, k: 2048, n: 3072, tail: "plain"},
		{m: 8192, k: 2048, n: 2048, tail: "dropout"},
		{m: 8192, k: 2048, n: 8192, tail: "geglu"},
		{m: 8192, k: 8192, n: 2048, tail: "residual"},
		{m: 8192, k: 2048, n: 3072, tail: "plain", lines: true},
		{m: 8192, k: 2048, n: 8192, tail: "geglu", lines: true},
		{m: 8192, k: 8192, n: 2048, tail: "residual", lines: true},
	}
	for i := range all {
		all[i].fp8, all[i].promote = "44", plan.DefaultPromote
	}
	return all
}()

func TestFP8KernelsCompile(t *testing.T) {
	scaled := newTrial(t, spec{m: 4096, n: 4096, k: 4096, tail: "plain", fp8: "44", blocks: true}, kerneltest.H100)
	trials := append(awkwardTrials(t, awkwardFP8, kerneltest.H100, 1), scaled, newTrial(t, workloadsFP8[0], kerneltest.H100))
	binaries := kerneltest.Compile(t, kerneltest.H100, recipes(trials)...)
	sass := kerneltest.SASS(t, binaries[len(binaries)-1])
	if !strings.Contains(sass, "QGMMA") || !strings.Contains(sass, "UTMASTG") {
		t.Error("an FP8 dual GEMM lacks the FP8 instruction, or stores without TMA")
	}
}

func TestIntervalIsAtMostWhatWasAsked(t *testing.T) {
	for asked, want := range map[int]int{0: 0, 32: 32, 64: 64, 96: 64, 128: 128, 224: 128, 512: 512, 992: 896, 1024: 0} {
		if got := interval(spec{m: 64, n: 64, k: 1024, tail: "plain", fp8: "44", promote: asked}.gemm()); got != want {
			t.Errorf("asked for %d, it promotes every %d; want %d", asked, got, want)
		}
	}
}

func TestFP8MustRunAlongK(t *testing.T) {
	p := spec{m: 64, n: 64, k: 64, tail: "plain", fp8: "44"}.gemm()
	p.B.Rows, p.B.Cols = p.B.Cols, p.B.Rows
	wantRefusal(t, p, kerneltest.H100, "along K")
	if Reads(p, kerneltest.H100) {
		t.Error("the operands count as readable")
	}
}

func TestAwkwardFP8GEMMs(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	checkWhole(t, rig, awkwardTrials(t, awkwardFP8, rig.GPU, 2))
}

// dot is a sum as the card gives it, as the model of its tensor cores does, and as it should be.
type dot struct{ got, modelled, exact float64 }

// dots multiplies each row of A by the same column of B.
func dots(rig *kerneltest.Rig, tr trial, a, b func(row, k int) float64) []dot {
	fill := func(m plan.Matrix, value func(row, k int) float64) graph.Tensor {
		return rig.Fill(m.Buffer, func(i int) float64 { return value(i/tr.K, i%tr.K) })
	}
	left, right := fill(tr.A, a), fill(tr.B, b)
	rig.Run(tr.recipe(tr.best()))
	out := tr.Epilogue.Stores[0].View
	sums, all := rig.Read(out.Buffer), make([]dot, tr.M)
	for row := range all {
		x, y := left, right
		x.Shape, x.Bytes = graph.Shape{tr.K}, x.Bytes[row*tr.K:][:tr.K]
		y.Shape, y.Bytes = x.Shape, y.Bytes[row*tr.K:][:tr.K]
		all[row] = dot{got: sums.At(out.At(row, row)), modelled: plantest.TensorCoreDot(x, y, tr.Promote)}
		for k := range tr.K {
			all[row].exact += x.At(k) * y.At(k)
		}
	}
	return all
}

// TestPromotionKeepsLongSums runs dot products that a 14-bit sum gets badly wrong.
// Shorter ones are padded with zeros, so that one kernel serves an interval.
func TestPromotionKeepsLongSums(t *testing.T) {
	const longest = 131072
	ones := func(uint64, int) float64 { return 1 }
	spike := func(_ uint64, k int) float64 { return float64(max(1, 128-128*k)) }
	uniform := func(seed uint64, k int) float64 { return float64(rand.New(rand.NewPCG(seed, uint64(k))).Float32()) }
	cases := []struct {
		name    string
		length  int
		element func(seed uint64, k int) float64
		sums    map[int]float64    // by interval
		losses  map[int][2]float64 // or bounds on the share of the exact sum that is lost
	}{
		{"ones", 16384, ones, map[int]float64{0: 16384, 32: 16384, 128: 16384, 512: 16384}, nil},
		{"ones", 32768, ones, map[int]float64{0: 16384, 32: 32768, 128: 32768, 512: 32768}, nil},
		{"ones", longest, ones, map[int]float64{0: 16384, 32: longest, 128: longest, 512: longest}, nil},
		{"128, then ones", 4096, spike, map[int]float64{0: 16384, 32: 20448, 128: 20352, 512: 19968}, nil},
		{"uniform", 4096, uniform, nil, map[int][2]float64{0: {0.04, 0.1}, 32: {0, 3e-4}, 128: {0, 1e-3}, 512: {2e-3, 1e-2}}},
		{"uniform", 32768, uniform, nil, map[int][2]float64{0: {0.3, 0.5}, 32: {0, 3e-4}, 128: {0, 1e-3}, 512: {2e-3, 1e-2}}},
		{"uniform", longest, uniform, nil, map[int][2]float64{0: {0.7, 0.85}, 32: {0, 3e-4}, 128: {0, 1e-3}, 512: {2e-3, 1e-2}}},
	}
	operand := func(seed uint64) func(row, k int) float64 {
		return func(row, k int) float64 {
			if row >= len(cases) || k >= cases[row].length {
				return 0
			}
			return cases[row].element(seed, k)
		}
	}
	rig := kerneltest.OpenHopper(t)
	var trials []trial
	for _, promote := range []int{0, 32, plan.DefaultPromote, 512} {
		trials = append(trials, newTrial(t, spec{m: len(cases), n: 8, k: longest, tail: "accumulators", fp8: "44", promote: promote}, rig.GPU))
	}
	rig.Precompile(recipes(trials)...)
	for _, tr := range trials {
		for i, d := range dots(rig, tr, operand(1), operand(2)) {
			c, loss := cases[i], 1-d.got/d.exact
			t.Logf("%s, K = %d, promoted every %d: %+v, %.3g%% lost", c.name, c.length, tr.Promote, d, 100*loss)
			// Split K adds the float32 sums in another order.
			if !(math.Abs(d.got-d.modelled) <= 2e-6*d.exact) {
				t.Error("that is not what the model of the tensor cores gives")
			}
			if want, ok := c.sums[tr.Promote]; ok && d.got != want {
				t.Errorf("want %g", want)
			}
			if want, ok := c.losses[tr.Promote]; ok && !(want[0] <= math.Abs(loss) && math.Abs(loss) <= want[1]) {
				t.Errorf("want a loss between %g and %g", want[0], want[1])
			}
		}
	}
}

func TestAmaxKeepsNaN(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	tr := awkwardTrials(t, awkwardFP8[:2], rig.GPU, 2)[1]
	in, _ := tr.prepare(t, rig, plantest.All)
	in.Tensor(tr.A.Buffer).Set(tr.A.At(tr.M-1, 5), math.NaN())
	rig.Upload(tr.A.Buffer, in[tr.A.Buffer])
	rig.Run(tr.recipe(tr.configs[0]))
	i := slices.IndexFunc(tr.Epilogue.Stores, func(s plan.Store) bool { return s.Kind == plan.AbsMax })
	if amax := tr.Epilogue.Stores[i].View; !math.IsNaN(rig.Read(amax.Buffer).At(amax.Offset)) {
		t.Errorf("got %v, want NaN", rig.Read(amax.Buffer).Float64s())
	}
}

func TestHugeBlockScalesKeepZeroAccumulators(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	tr := awkwardTrials(t, awkwardFP8, rig.GPU, 2)[len(awkwardFP8)-1]
	tr.prepare(t, rig, plantest.Some(2))
	rig.Fill(tr.A.Buffer, func(int) float64 { return 0 })
	for _, scales := range []*plan.Matrix{tr.A.Scales, tr.B.Scales} {
		rig.Fill(scales.Buffer, func(int) float64 { return 0x1p100 })
	}
	rig.Run(tr.recipe(tr.configs[0]))
	if got := rig.Read(tr.Epilogue.Stores[0].View.Buffer).Float64s(); slices.Max(got) != 0 || slices.Min(got) != 0 {
		t.Errorf("got from %v to %v, want 0", slices.Min(got), slices.Max(got))
	}
}
