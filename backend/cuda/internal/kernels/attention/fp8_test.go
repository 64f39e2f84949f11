package attention

import (
	"fmt"
	"math"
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

func TestFP8KernelsCompileWithoutSpills(t *testing.T) {
	for _, name := range []string{"A1", "A3"} {
		r := families.MustRecipe(t, shape(t, name).FP8(graph.BF16, plan.DefaultPromote), kerneltest.H100)
		if b := kerneltest.Compile(t, kerneltest.H100, r); !strings.Contains(kerneltest.SASS(t, b[1]), "QGMMA") {
			t.Errorf("%s has no FP8 wgmma", name)
		}
	}
	for _, name := range []string{"A1", "A3"} {
		kerneltest.Compile(t, kerneltest.H100, families.MustRecipe(t, withManyDescales(shape(t, name)), kerneltest.H100))
	}
	widening := families.MustRecipe(t, shape(t, "odd sizes").FP8Cache(graph.F16), kerneltest.A100)
	kerneltest.Compile(t, kerneltest.A100, kernel.Recipe{Launches: widening.Launches[:1]})
}

func TestFP8StepsAreWidenedWhereTheyMustBe(t *testing.T) {
	byKey := shape(t, "full").FP8(graph.BF16, 128)
	byKey.DescaleK.Offset, byKey.DescaleK.Stride[2] = 0, 1
	for _, c := range []struct {
		step *plan.Attention
		gpu  arch.Arch
		want string
	}{
		{shape(t, "capped").FP8(graph.F16, 32), kerneltest.H100, "transpose_values hopper"},
		{shape(t, "full").FP8(graph.BF16, 0), kerneltest.A100, "widen widen widen portable"},
		{shape(t, "narrow keys").FP8(graph.BF16, 128), kerneltest.H100, "widen widen widen hopper"},
		{byKey, kerneltest.H100, "widen widen widen hopper"},
		{withManyDescales(shape(t, "causal grouped")), kerneltest.H100, "transpose_values hopper"},
		{shape(t, "full").FP8Cache(graph.BF16), kerneltest.H100, "widen widen hopper"},
		{shape(t, "full").FP8Cache(graph.F32), kerneltest.H100, "widen widen split"},
	} {
		if got := at.LaunchNames(families.MustRecipe(t, c.step, c.gpu)); got != c.want {
			t.Errorf("%v on %s: got the launches %q, want %q", c.step, c.gpu.Name, got, c.want)
		}
	}
}

func TestNoTilingAccumulatesPastThePromotionInterval(t *testing.T) {
	for _, name := range []string{"A1", "A3", "A4", "packed"} {
		for _, promote := range []int{0, 32, 96, 128, 160, 512} {
			all := tilings(shape(t, name).FP8(graph.BF16, promote), kerneltest.H100)
			if len(all) == 0 || slices.ContainsFunc(all, func(c tiling) bool {
				return c.promoteTiles*c.keys > promote || promote != 0 && c.promoteTiles == 0
			}) {
				t.Errorf("%s, promoting every %d keys, has the tilings %+v", name, promote, all)
			}
		}
	}
}

func TestBadFP8StepsAreRefused(t *testing.T) {
	for want, change := range map[string]func(*plan.Attention){
		"K and V in e4m3":   func(a *plan.Attention) { a.V.Buffer.DType = graph.E5M2 },
		"a 16-bit output":   func(a *plan.Attention) { a.Out.Buffer.DType = graph.F32 },
		"a multiple of 32":  func(a *plan.Attention) { a.Promote = 100 },
		"takes no descale":  func(a *plan.Attention) { a.Q.Buffer.DType = graph.BF16 },
		"in f32 or e8m0":    func(a *plan.Attention) { a.DescaleV.Buffer.DType = graph.BF16 },
		"promotion need K ": func(a *plan.Attention) { a.K.Buffer.DType = graph.BF16 },
	} {
		a := shape(t, "full").FP8(graph.BF16, 128)
		change(a)
		if _, err := families.Recipe(a, kerneltest.H100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

// exactWeights makes every score a small whole multiple of ln 2. Unless a bias or a
// function changes the scores, the weights are then powers of two, which E4M3 holds
// exactly, and the kernel must be as accurate as its output's type.
func exactWeights(a *plan.Attention) func(plantest.Memory) {
	const descaleQ, descaleK, descaleV = 0.75, 1.5, 1.25
	a.Scale = math.Ln2 / (descaleQ * descaleK)
	return func(m plantest.Memory) {
		for i, x := range []float64{descaleQ, descaleK, descaleV} {
			m.Tensor(a.DescaleQ.Buffer).Set(i, x)
		}
		share := math.Sqrt(5 / float64(a.Dim)) // of elements that are not 0, for scores of variance 5
		for seed, b := range []*plan.Buffer{a.Q.Buffer, a.K.Buffer} {
			values := m.Tensor(b)
			for i := range b.Len {
				x := kerneltest.Normal(uint64(seed), i)
				if values.Set(i, 0); math.Erfc(math.Abs(x)/math.Sqrt2) < share {
					values.Set(i, math.Copysign(1, x))
				}
			}
		}
	}
}

func TestFP8OnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	for i, c := range []struct {
		shape   string
		promote int
	}{
		{"full", 0}, {"causal grouped", 128}, {"causal grouped", 384}, {"window of wide heads", 128}, {"two-sided", 64}, {"first rows empty", 32},
		{"last rows empty", 96}, {"dropout", 128}, {"shared bias", 128}, {"padded window", 128}, {"packed", 128}, {"capped", 128}, {"unaligned", 128},
	} {
		a := shape(t, c.shape).FP8([]graph.DType{graph.BF16, graph.F16}[i%2], c.promote)
		trials = append(trials, onOnePath(t, rig.GPU, fmt.Sprint(c.shape, " promoted every ", c.promote), a, exactWeights(a)))
	}
	at.Run(t, rig, append(trials, onOnePath(t, rig.GPU, "a prompt through a cache", shape(t, "padded").FP8Cache(graph.BF16), nil)))
}

// withManyDescales builds the step with a descale for each query, and for each head of keys and of values.
func withManyDescales(c plantest.Attention) *plan.Attention {
	a := c.FP8(graph.BF16, plan.DefaultPromote)
	a.DescaleQ, a.DescaleK, a.DescaleV = c.Layout.Tensor(graph.F32, a.Batch, a.Heads, a.Queries, 1), c.Layout.Tensor(graph.F32, a.Batch, a.KVHeads, 1, 1), c.Layout.Tensor(graph.F32, a.Batch, a.KVHeads, 1, 1)
	a.DescaleK.Stride[2], a.DescaleV.Stride[2] = 0, 0
	return a
}

func TestManyDescalesOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	for _, name := range []string{"causal grouped", "window of wide heads", "padded window", "two-sided"} {
		a := withManyDescales(shape(t, name))
		exact := exactWeights(a)
		trials = append(trials, onOnePath(t, rig.GPU, name, a, func(m plantest.Memory) {
			exact(m)
			for first, d := range map[float64]*plan.Buffer{0.75: a.DescaleQ.Buffer, 1.5: a.DescaleK.Buffer, 1.25: a.DescaleV.Buffer} {
				for i := range d.Len {
					m.Tensor(d).Set(i, first*float64(1+i%3%2))
				}
			}
		}))
	}
	at.Run(t, rig, trials)
}

// Descales at the ends of float32's range must not make NaN of finite operands.
func TestExtremeDescalesOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.OpenHopper(t))
	a := shape(t, "window of wide heads").FP8(graph.F16, 128)
	exact, trials := exactWeights(a), []at.Trial{}
	for _, descale := range []float64{0x1p-126, 0x1p30} {
		trials = append(trials, onOnePath(t, rig.GPU, fmt.Sprint("descales of ", descale), a, func(m plantest.Memory) {
			exact(m)
			m.Tensor(a.DescaleQ.Buffer).Set(a.DescaleQ.Offset, descale)
			m.Tensor(a.DescaleK.Buffer).Set(a.DescaleK.Offset, descale)
		}))
	}
	at.Run(t, rig, trials)
}

func TestWideningKeepsTheLargestF16FiniteOnGPU(t *testing.T) {
	rig, a := kerneltest.Open(t), shape(t, "one key").FP8Cache(graph.F16)
	reads, _ := a.Buffers()
	for _, b := range reads {
		rig.Fill(b, func(int) float64 { return 256 })
	}
	rig.Run(families.MustRecipe(t, a, rig.GPU))
	if got := rig.Read(a.Out.Buffer).At(0); got != 65504 {
		t.Errorf("got %g, want 65504", got)
	}
}
