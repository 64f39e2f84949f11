package attention

import (
	"bytes"
	"fmt"
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

var shapes = []plantest.Attention{
	{Name: "one key", Batch: 1, Heads: 1, Queries: 1, Dim: 8},
	{Name: "full", Batch: 2, Heads: 3, Queries: 200, Dim: 64, Left: plantest.Open, Right: plantest.Open, LSE: true},
	{Name: "causal grouped", Batch: 2, Heads: 8, KVHeads: 2, Queries: 700, Dim: 128, Left: plantest.Open, Layout: plantest.PackedQKV, LSE: true},
	{Name: "window of wide heads", Batch: 1, Heads: 4, KVHeads: 2, Queries: 515, Dim: 256, Left: 130, Layout: plantest.BHSD, LSE: true},
	{Name: "two-sided", Batch: 3, Heads: 12, Queries: 1100, Dim: 64, Left: 64, Right: 64},
	{Name: "diagonal", Batch: 1, Heads: 6, KVHeads: 2, Queries: 130, Dim: 32},
	{Name: "decoding", Batch: 2, Heads: 4, KVHeads: 1, Queries: 3, Keys: 1001, Dim: 128, Left: -700, Right: 998, LSE: true},
	{Name: "first rows empty", Batch: 1, Heads: 2, Queries: 400, Keys: 90, Dim: 80, ValueDim: 96, Left: plantest.Open, Right: -310, LSE: true},
	{Name: "last rows empty", Batch: 1, Heads: 2, Queries: 500, Keys: 70, Dim: 192, ValueDim: 128, Left: 9, LSE: true},
	{Name: "narrow keys", Batch: 1, Heads: 2, Queries: 150, Dim: 24, ValueDim: 200, Left: 40, Right: plantest.Open, RunTimeScale: true},
	{Name: "odd sizes", Batch: 2, Heads: 2, Queries: 67, Keys: 45, Dim: 5, ValueDim: 3, Left: plantest.Open, Right: 7, LSE: true},
	{Name: "unaligned", Batch: 2, Heads: 2, Queries: 99, Dim: 64, ValueDim: 255, Left: 50, Layout: plantest.Unaligned},
	{Name: "full bias", Batch: 2, Heads: 2, Queries: 210, Dim: 128, Left: plantest.Open, Right: plantest.Open, Bias: plantest.FullBias, LSE: true},
	{Name: "shared bias", Batch: 2, Heads: 4, KVHeads: 2, Queries: 140, Keys: 203, Dim: 64, Left: 30, Right: 70, Bias: plantest.SharedBias, RunTimeScale: true},
	{Name: "key bias", Batch: 3, Heads: 2, Queries: 160, Dim: 256, Left: plantest.Open, Bias: plantest.KeyBias},
	{Name: "transposed bias", Batch: 1, Heads: 2, Queries: 77, Keys: 120, Dim: 16, Left: plantest.Open, Right: plantest.Open, Bias: plantest.TransposedBias},
	{Name: "dropout", Batch: 2, Heads: 4, KVHeads: 1, Queries: 320, Dim: 128, Left: 150, Dropout: 0.3, LSE: true},
	{Name: "dropout of a shard", Batch: 2, Heads: 4, KVHeads: 2, Queries: 192, Keys: 255, Dim: 128, Right: 63, Dropout: 0.3, FirstKey: 129},
	{Name: "everything", Batch: 2, Heads: 3, Queries: 190, Keys: 211, Dim: 64, Left: 45, Right: 21, Bias: plantest.FullBias, Dropout: 0.1, RunTimeScale: true, LSE: true},
	{Name: "many heads", Batch: 2, Heads: 65537, Queries: 1, Dim: 8},
}

var features = []plantest.Attention{
	{Name: "padded", Batch: 5, Heads: 4, KVHeads: 2, Queries: 400, Dim: 128, Left: plantest.Open, Right: plantest.Open, Padded: true, LSE: true},
	{Name: "padded window", Batch: 6, Heads: 2, Queries: 300, Keys: 555, Dim: 64, Left: 90, Padded: true, BottomRight: true, Sinks: true, LSE: true},
	{Name: "packed", Batch: 1, Heads: 4, KVHeads: 1, Queries: 1200, Keys: 1500, Dim: 128, Left: plantest.Open, Sequences: 7, BottomRight: true, Score: plantest.ALiBi, LSE: true},
	{Name: "packed short", Batch: 1, Heads: 3, Queries: 900, Dim: 40, Left: 11, Right: 3, Sequences: 70, Bias: plantest.SharedBias, Dropout: 0.2},
	{Name: "capped", Batch: 1, Heads: 4, KVHeads: 2, Queries: 333, Dim: 256, Left: 200, Score: plantest.Softcap, Sinks: true, RunTimeScale: true, LSE: true},
	{Name: "gated", Batch: 2, Heads: 2, Queries: 290, Keys: 301, Dim: 64, Left: 40, Right: 40, Score: plantest.Gated, Bias: plantest.KeyBias},
	{Name: "dropped scores", Batch: 1, Heads: 2, Queries: 70, Dim: 16, Left: plantest.Open, Score: plantest.Dropped},
}

// weightRounding is the most that E4M3 changes a weight by.
const weightRounding = 0x1p-4

// tolerance bounds an output's error, relative to the largest output: a few
// roundings in the 16-bit types, and those of the long sums in the others.
func tolerance(a *plan.Attention) float64 {
	if a.TF32 {
		return 3e-3
	}
	if inFP8(a) && (a.Bias.Buffer != nil || a.Score != nil) { // see exactWeights
		return weightRounding
	}
	return map[graph.DType]float64{graph.BF16: 8e-3, graph.F16: 1e-3, graph.F32: 2e-6, graph.F64: 1e-14}[a.Out.Buffer.DType]
}

// trialOf makes a trial with no recipes yet. inputs may be nil.
func trialOf(name string, a *plan.Attention, inputs func(plantest.Memory)) at.Trial {
	return at.Trial{
		Name: fmt.Sprint(name, " in ", a.Q.Buffer.DType), Step: a, Inputs: inputs, Recipes: map[string]kernel.Recipe{}, Rows: min(1500, 500_000/a.Keys),
		Tolerance: func(b *plan.Buffer) float64 {
			if b == a.LSE && !a.TF32 { // no 16-bit rounding enters it
				return min(tolerance(a), 1e-5)
			}
			return tolerance(a)
		},
	}
}

// onOnePath makes a trial of the kernel that gpu gets.
func onOnePath(t testing.TB, gpu arch.Arch, name string, a *plan.Attention, inputs func(plantest.Memory)) at.Trial {
	t.Helper()
	tr, r := trialOf(name, a, inputs), families.MustRecipe(t, a, gpu)
	tr.Recipes[at.LaunchNames(r)], tr.Rows = r, 160
	return tr
}

// onBothPaths adds the portable kernel.
func onBothPaths(t testing.TB, gpu arch.Arch, name string, a *plan.Attention, inputs func(plantest.Memory)) at.Trial {
	t.Helper()
	tr := trialOf(name, a, inputs)
	tr.Recipes = at.BothPaths(gpu, func(gpu arch.Arch) kernel.Recipe { return families.MustRecipe(t, a, gpu) })
	return tr
}

func TestShapesOnGPU(t *testing.T)   { runCases(t, kerneltest.Open(t), shapes) }
func TestFeaturesOnGPU(t *testing.T) { runCases(t, withFewSMs(kerneltest.Open(t)), features) }

// withFewSMs makes small problems run as large ones do: with several warpgroups
// in a block, and many items for each.
func withFewSMs(rig *kerneltest.Rig) *kerneltest.Rig {
	rig.GPU.SMs = 3
	return rig
}

// runCases takes each case in one 16-bit type and one wider one.
func runCases(t *testing.T, rig *kerneltest.Rig, cases []plantest.Attention) {
	t.Helper()
	var trials []at.Trial
	for i, c := range cases {
		narrow, wide := c.Step([]graph.DType{graph.BF16, graph.F16}[i%2]), c.Step([]graph.DType{graph.F64, graph.F32, graph.F32}[i%3])
		wide.TF32 = i%9 == 4
		trials = append(trials, onBothPaths(t, rig.GPU, c.Name, narrow, nil), onBothPaths(t, rig.GPU, c.Name, wide, nil))
	}
	at.Run(t, rig, trials)
}

// A hidden tile that is multiplied all the same shows, since its values are NaN.
func TestHiddenTilesAreSkippedOnGPU(t *testing.T) {
	const keys, gapFirst, gapEnd, margin = 5000, 1000, 4500, 256
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	for _, c := range []plantest.Attention{
		{Name: "by head", Batch: 1, Heads: 4, KVHeads: 1, Queries: 470, Dim: 64, Bias: plantest.FullBias, LSE: true},
		{Name: "shared", Batch: 3, Heads: 3, Queries: 600, Dim: 128, Bias: plantest.SharedBias, Padded: true},
		{Name: "by key", Batch: 3, Heads: 2, Queries: 300, Dim: 32, Bias: plantest.KeyBias},
	} {
		c.Keys, c.Left, c.Right = keys, plantest.Open, plantest.Open
		a := c.Step(graph.BF16)
		if !SkipsTiles(a) {
			t.Fatalf("%s: no tiles are skipped", c.Name)
		}
		tr := onBothPaths(t, rig.GPU, c.Name, a, func(m plantest.Memory) {
			// Few elements are visible, so that most tiles are hidden and the others hang on one.
			bias := m.Tensor(a.Bias.Buffer)
			for i := range bias.Len() {
				if row, key := i/keys, i%keys; key >= gapFirst && key < gapEnd || row/200%3 == 1 || kerneltest.Normal(3, i) < 2.9 && key != row*37%keys {
					bias.Set(i, math.Inf(-1))
				}
				// Other tiles have a bias of zero, but for one element that counts.
				if row, key := i/keys, i%keys; key < 500 && row/200%3 != 1 {
					bias.Set(i, map[bool]float64{true: 6}[key == 250+row%7 && row%50 == 49])
				}
			}
		})
		tr.Unread = func(m plantest.Memory) {
			for batch := range a.Batch {
				for key := gapFirst + margin; key < gapEnd-margin; key++ {
					m.Tensor(a.V.Buffer).Set(a.V.At(batch, 0, key, 0), math.NaN())
				}
			}
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}

func TestBadSequencesAreReportedOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	for _, name := range []string{"padded", "packed"} {
		a := shape(t, name).Step(graph.BF16)
		tr := onBothPaths(t, rig.GPU, name, a, nil)
		bad := []float64{-1, float64(a.Keys + 1), 1 << 40}
		if a.Sequences.Packed {
			bad = append(bad, 5) // below the offset before it
		}
		tr.Prepare(t, rig)
		for kernelName, recipe := range tr.Recipes {
			for _, bound := range bad {
				rig.Fill(a.Sequences.Keys, func(i int) float64 {
					if i == 3 {
						return bound
					}
					return float64(10 * i)
				})
				rig.Run(recipe)
				if got, faulted := rig.Fault(); !faulted || got != int64(bound) {
					t.Errorf("%s, %s: a bound of %g gives the fault %d, %t", name, kernelName, bound, got, faulted)
				}
			}
		}
	}
}

func TestExtremeScoresOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []at.Trial
	for _, elem := range []graph.DType{graph.F16, graph.F32} {
		c := plantest.Attention{Batch: 1, Heads: 2, Queries: 450, Dim: 64, Left: 300, RunTimeScale: true, LSE: true}
		for _, scale := range []float64{0, -0.125, 1e12} {
			a := c.Step(elem)
			a.Scale = scale
			trials = append(trials, onBothPaths(t, rig.GPU, fmt.Sprint("scale ", scale), a, nil))
		}

		rising := c.Step(elem)
		trials = append(trials, onBothPaths(t, rig.GPU, "scores that rise with the key", rising, func(m plantest.Memory) {
			for head := range c.Heads {
				for i := range c.Queries {
					m.Tensor(rising.Q.Buffer).Set(rising.Q.At(0, head, i, 0), float64(i%5))
					m.Tensor(rising.K.Buffer).Set(rising.K.At(0, head, i, 0), float64(i-c.Queries/2)/8)
				}
			}
		}))

		c.Bias = plantest.SharedBias
		masked := c.Step(elem)
		trials = append(trials, onBothPaths(t, rig.GPU, "rows masked wholly and in part", masked, func(m plantest.Memory) {
			for i := range c.Queries {
				hidden, fill := []int{0, c.Queries, i - 3, i - 3}[i%4], []float64{0, math.Inf(-1), math.Inf(-1), -1e9}[i%4]
				for j := range hidden {
					m.Tensor(masked.Bias.Buffer).Set(masked.Bias.At(0, 0, i, j), fill)
				}
			}
		}))
	}
	at.Run(t, rig, trials)
}

// The cost model picks few tilings for small problems, so this test takes a
// spread of all.
func TestTilingsOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.OpenHopper(t))
	var trials []at.Trial
	for _, c := range []plantest.Attention{
		{Name: "ungrouped", Batch: 2, Heads: 3, Queries: 777, Dim: 64, Left: 100, Right: 37, LSE: true},
		{Name: "causal", Batch: 1, Heads: 3, Queries: 590, Dim: 64, Left: plantest.Open, LSE: true},
		{Name: "groups of 12", Batch: 1, Heads: 12, KVHeads: 1, Queries: 500, Dim: 128, Left: plantest.Open},
		{Name: "groups of 2", Batch: 1, Heads: 4, KVHeads: 2, Queries: 600, Keys: 333, Dim: 256, ValueDim: 232, Left: 200},
		{Name: "packed", Batch: 1, Heads: 2, Queries: 1500, Dim: 128, Left: 300, Sequences: 5, BottomRight: true},
		{Name: "modified", Batch: 1, Heads: 3, Queries: 500, Dim: 64, Left: 70, Bias: plantest.SharedBias, Dropout: 0.2},
	} {
		tr := trialOf(c.Name, c.Step(graph.BF16), nil)
		for i, choice := range tilings(tr.Step, rig.GPU) {
			if i%7 == 3 {
				tr.Recipes[fmt.Sprintf("%+v", choice)] = kerneltest.MustRecipe(rig.GPU, func(s *codegen.Sequence) { choice.add(s, tr.Step) })
			}
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}

// The second batch entry lies 2^31 elements on, and must give what it gives nearby.
func TestFarOffsetsOnGPU(t *testing.T) {
	const gap = 1 << 31
	rig := kerneltest.Open(t)
	near := plantest.Attention{Batch: 2, Heads: 2, Queries: 100, Dim: 64, Left: 30, Layout: plantest.PackedQKV}.Step(graph.BF16)
	far, inputs, outputs := *near, near.Q.Stride[0], near.Out.Stride[0]
	wide := &plan.Buffer{DType: graph.BF16, Len: gap + inputs + outputs}
	far.Out.Offset = inputs
	for _, h := range []*plan.Heads{&far.Q, &far.K, &far.V, &far.Out} {
		h.Buffer, h.Stride[0] = wide, gap
	}
	second, to := rig.Random(near.Q.Buffer, 1, 1).Bytes[2*inputs:], rig.Address(wide).Add(2*gap)
	nearRecipes := onBothPaths(t, rig.GPU, "", near, nil).Recipes
	for name, recipe := range onBothPaths(t, rig.GPU, "", &far, nil).Recipes {
		rig.Poison(wide)
		rig.Do(func() error { return rig.Card.Stream.Upload(to, second) })
		rig.Run(nearRecipes[name])
		rig.Run(recipe)
		if !bytes.Equal(rig.ReadPart(wide, gap+inputs, outputs).Bytes, rig.ReadPart(near.Out.Buffer, outputs, outputs).Bytes) {
			t.Errorf("%s: the outputs differ", name)
		}
	}
}
