package backward

import (
	"fmt"
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// mainKernel names a recipe's last launch.
func mainKernel(r kernel.Recipe) string { return r.Launches[len(r.Launches)-1].Name }

// tolerance bounds a gradient's error, relative to its largest element: a few
// roundings in the 16-bit types, and those of the long sums in the others.
func tolerance(g *plan.AttentionGrad) float64 {
	if g.TF32 {
		return 3e-3
	}
	return map[graph.DType]float64{graph.BF16: 1e-2, graph.F16: 1.3e-3, graph.F32: 4e-6, graph.F64: 2e-14}[g.Q.Buffer.DType]
}

var (
	families        = at.Families[*plan.AttentionGrad]{Candidates, PortableCandidates}
	forwardFamilies = at.Families[*plan.Attention]{attention.Candidates, attention.PortableCandidates}
)

// trialOf makes a trial with no recipes yet.
func trialOf(t testing.TB, gpu arch.Arch, name string, g *plan.AttentionGrad) at.Trial {
	t.Helper()
	forward := forwardFamilies.MustRecipe(t, &g.Attention, gpu)
	return at.Trial{
		Name: fmt.Sprint(name, " in ", g.Q.Buffer.DType), Step: &g.Attention, Grad: g, Forward: forward, Recipes: map[string]kernel.Recipe{},
		Rows: 300, Tolerance: func(*plan.Buffer) float64 { return tolerance(g) },
	}
}

// onBothPaths makes a trial of the kernels that gpu gets, and of the portable ones.
func onBothPaths(t testing.TB, gpu arch.Arch, name string, g *plan.AttentionGrad) at.Trial {
	t.Helper()
	tr := trialOf(t, gpu, name, g)
	tr.Recipes = at.BothPaths(gpu, func(gpu arch.Arch) kernel.Recipe { return families.MustRecipe(t, g, gpu) })
	return tr
}

var shapes = []plantest.Attention{
	{Name: "two keys", Batch: 1, Heads: 1, Queries: 1, Keys: 2, Dim: 8, Right: 1},
	{Name: "no mask", Batch: 2, Heads: 3, Queries: 300, Dim: 64, Left: plantest.Open, Right: plantest.Open},
	{Name: "causal and packed", Batch: 2, Heads: 8, KVHeads: 2, Queries: 700, Dim: 128, Left: plantest.Open, Layout: plantest.PackedQKV},
	{Name: "widest heads", Batch: 1, Heads: 4, KVHeads: 2, Queries: 515, Dim: 256, Left: 130, Layout: plantest.BHSD},
	{Name: "narrow window", Batch: 3, Heads: 12, Queries: 1100, Dim: 64, Left: 64, Right: 64},
	{Name: "most keys unseen", Batch: 2, Heads: 4, KVHeads: 1, Queries: 3, Keys: 1001, Dim: 128, Left: -700, Right: 998},
	{Name: "first queries fully masked", Batch: 1, Heads: 2, Queries: 400, Keys: 90, Dim: 80, ValueDim: 96, Left: plantest.Open, Right: -310},
	{Name: "last queries fully masked", Batch: 1, Heads: 2, Queries: 600, Keys: 170, Dim: 192, ValueDim: 128, Left: 9},
	{Name: "wide values", Batch: 1, Heads: 2, Queries: 150, Dim: 24, ValueDim: 200, Left: 40, Right: plantest.Open, RunTimeScale: true},
	{Name: "odd and unaligned", Batch: 2, Heads: 2, Queries: 67, Keys: 45, Dim: 5, ValueDim: 255, Left: plantest.Open, Right: 7, Layout: plantest.Unaligned},
	{Name: "a bias for each head", Batch: 2, Heads: 2, Queries: 210, Dim: 128, Left: plantest.Open, Right: plantest.Open, Bias: plantest.FullBias},
	{Name: "padding mask and dropout", Batch: 3, Heads: 2, Queries: 160, Dim: 256, Left: plantest.Open, Bias: plantest.KeyBias, Dropout: 0.2},
	{Name: "transposed bias", Batch: 1, Heads: 2, Queries: 77, Keys: 220, Dim: 16, Left: plantest.Open, Right: plantest.Open, Bias: plantest.TransposedBias},
	{Name: "grouped dropout", Batch: 2, Heads: 4, KVHeads: 1, Queries: 320, Dim: 128, Left: 150, Dropout: 0.3},
	{Name: "dropout of a shard", Batch: 2, Heads: 4, KVHeads: 2, Queries: 192, Keys: 255, Dim: 128, Right: 63, Dropout: 0.3, FirstKey: 129},
	{Name: "all features", Batch: 2, Heads: 3, Queries: 190, Keys: 211, Dim: 64, Left: 45, Right: 21, Bias: plantest.SharedBias, Dropout: 0.1, RunTimeScale: true},
	{Name: "past the grid limit", Batch: 1, Heads: 65537, Queries: 1, Keys: 2, Dim: 8, Right: 1},
}

// variants gives shape number i in one 16-bit type, and in one of the wider ones.
func variants(i int) []*plan.AttentionGrad {
	narrow, wide := shapes[i].Grad([]graph.DType{graph.BF16, graph.F16}[i/2%2]), shapes[i].Grad([]graph.DType{graph.F32, graph.F64}[i%2])
	narrow.Deterministic, wide.TF32 = i%3 == 0, i == 6
	return []*plan.AttentionGrad{narrow, wide}
}

func TestShapesOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []at.Trial
	for i, c := range shapes {
		for _, g := range variants(i) {
			trials = append(trials, onBothPaths(t, rig.GPU, c.Name, g))
		}
	}
	at.Run(t, rig, trials)
}

func TestScalesAndHiddenRowsOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	c := plantest.Attention{Batch: 1, Heads: 2, Queries: 330, Dim: 64, Left: 200, RunTimeScale: true, Bias: plantest.SharedBias}
	var trials []at.Trial
	for _, elem := range []graph.DType{graph.BF16, graph.F32} {
		for _, scale := range []float64{0, -0.125, 0.125} {
			g := c.Grad(elem)
			g.Scale = scale
			tr := onBothPaths(t, rig.GPU, fmt.Sprint("scale ", scale), g)
			tr.Inputs = func(m plantest.Memory) {
				for i := range c.Queries {
					hidden, fill := []int{0, c.Queries, i - 3, i - 3}[i%4], []float64{0, math.Inf(-1), math.Inf(-1), -1e9}[i%4]
					for j := range hidden {
						m.Tensor(g.Bias.Buffer).Set(g.Bias.At(0, 0, i, j), fill)
					}
				}
			}
			trials = append(trials, tr)
		}
	}
	at.Run(t, rig, trials)
}

var extras = []plantest.Attention{
	{Name: "padded", Batch: 5, Heads: 4, KVHeads: 2, Queries: 450, Keys: 520, Dim: 64, Left: 150, Padded: true, BottomRight: true, Sinks: true},
	{Name: "packed", Batch: 1, Heads: 2, Queries: 2500, Keys: 2300, Dim: 128, Left: plantest.Open, Right: plantest.Open, Sequences: 9, Score: plantest.Softcap},
	{Name: "packed and biased", Batch: 1, Heads: 2, Queries: 700, Dim: 256, Left: 90, Right: 5, Sequences: 40, BottomRight: true, Bias: plantest.SharedBias},
	{Name: "ALiBi with dropout", Batch: 2, Heads: 2, Queries: 301, Dim: 64, Left: 100, Score: plantest.ALiBi, Dropout: 0.2, Bias: plantest.FullBias},
	{Name: "gated", Batch: 2, Heads: 2, Queries: 200, Dim: 32, Left: plantest.Open, Right: plantest.Open, Padded: true, Score: plantest.Gated},
	{Name: "dropped scores", Batch: 1, Heads: 2, Queries: 70, Dim: 16, Left: plantest.Open, Score: plantest.Dropped},
	{Name: "packed with dropout", Batch: 1, Heads: 4, KVHeads: 2, Queries: 600, Dim: 64, ValueDim: 40, Left: plantest.Open, Sequences: 11, Dropout: 0.2, Sinks: true},
}

func TestSequencesAndScoreFunctionsOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	at.Run(t, rig, extraTrials(t, rig.GPU))
}

func extraTrials(t *testing.T, gpu arch.Arch) []at.Trial {
	var trials []at.Trial
	for i, c := range extras {
		steps := []*plan.AttentionGrad{c.Grad([]graph.DType{graph.BF16, graph.F16}[i%2])}
		if c.Dim <= 64 {
			steps = append(steps, c.Grad([]graph.DType{graph.F32, graph.F64}[i%2]))
		}
		for _, g := range steps {
			if g.Deterministic = i%2 == 1; c.Bias != plantest.NoBias {
				plantest.WithDBias(g)
			}
			trials = append(trials, onBothPaths(t, gpu, c.Name, g))
		}
	}
	return trials
}

// The bias hides a checkerboard of tiles, and all tiles of some queries and of some keys. On the last keys it is zero, but for a few elements.
func TestHiddenTilesOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []at.Trial
	for i, c := range []plantest.Attention{
		{Name: "for each head", Batch: 1, Heads: 4, KVHeads: 1, Queries: 2200, Keys: 1000, Dim: 128, Left: plantest.Open, Right: plantest.Open, Bias: plantest.FullBias},
		{Name: "shared, in a window", Batch: 2, Heads: 4, KVHeads: 2, Queries: 1500, Dim: 64, Left: 700, Right: 30, Bias: plantest.SharedBias, Padded: true},
	} {
		g := c.Grad(graph.BF16)
		if g.Deterministic = i == 0; !attention.SkipsTiles(&g.Attention) {
			t.Fatalf("%s is too small for tiles to be skipped", c.Name)
		}
		tr := onBothPaths(t, rig.GPU, c.Name, g)
		tr.Inputs = func(m plantest.Memory) {
			bias := m.Tensor(g.Bias.Buffer)
			for n := range bias.Len() {
				head, query, key := n/g.Keys/g.Queries, n/g.Keys%g.Queries, n%g.Keys
				if (query/200+key/300+head)%3 != 0 || query/300 == 2 || key/300 == 1 {
					bias.Set(n, math.Inf(-1))
				} else if key >= 600 && (query%290 != 150 || key%250 != 200) {
					bias.Set(n, 0)
				}
			}
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}

// The cost model picks few tilings for small problems, so this test takes them
// all, in both modes. With few SMs each block takes many jobs.
func TestTilingsOnGPU(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	var trials []at.Trial
	for _, c := range []plantest.Attention{
		{Name: "narrow heads", Batch: 2, Heads: 2, KVHeads: 1, Queries: 2400, Dim: 64, Left: 300, Right: 37},
		{Name: "short", Batch: 5, Heads: 9, Queries: 300, Dim: 64, Left: plantest.Open},
		{Name: "groups of 4", Batch: 1, Heads: 8, KVHeads: 2, Queries: 900, Dim: 128, Left: plantest.Open},
		{Name: "two passes", Batch: 1, Heads: 4, KVHeads: 2, Queries: 600, Keys: 533, Dim: 256, ValueDim: 232, Left: 200},
	} {
		for _, deterministic := range []bool{false, true} {
			tr := trialOf(t, rig.GPU, fmt.Sprint(c.Name, ", deterministic ", deterministic), c.Grad(graph.BF16))
			tr.Grad.Deterministic = deterministic
			p, gpu := problemOf(tr.Grad), rig.GPU
			for i, choice := range tilings(p, gpu) {
				gpu.SMs = []int{5, rig.GPU.SMs, 1}[i%3]
				choice.section = min(choice.section, 7) // so that the last is short
				tr.Recipes[fmt.Sprintf("%+v on %d SMs", choice, gpu.SMs)] = kerneltest.MustRecipe(gpu, func(s *codegen.Sequence) { choice.add(s, p) })
			}
			trials = append(trials, tr)
		}
	}
	at.Run(t, rig, trials)
}

// BenchmarkAttentionGrad counts 2.5 times the forward operations, over visible pairs.
func BenchmarkAttentionGrad(b *testing.B) {
	for _, c := range at.Benchmarks {
		b.Run(c.Name, func(b *testing.B) {
			rig := kerneltest.Open(b)
			g := c.Grad(graph.BF16)
			tr := trialOf(b, rig.GPU, c.Name, g)
			tr.Recipes["best"] = families.MustRecipe(b, g, rig.GPU)
			tr.Benchmark(b, rig, 2*(3*g.Dim+2*g.ValueDim))
		})
	}
}
