package attention

import (
	"fmt"
	"math"
	"slices"
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/attention/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plantest"
)

var shapes = []at.Case{
	{Name: "one key", Batch: 1, Heads: 1, Queries: 1, Dim: 8},
	{Name: "full", Batch: 2, Heads: 3, Queries: 200, Dim: 64, Left: at.Open, Right: at.Open, LSE: true},
	{Name: "causal grouped", Batch: 2, Heads: 8, KVHeads: 2, Queries: 700, Dim: 128, Left: at.Open, Layout: at.Packed, LSE: true},
	{Name: "window of wide heads", Batch: 1, Heads: 4, KVHeads: 2, Queries: 515, Dim: 256, Left: 130, Layout: at.BHSD, LSE: true},
	{Name: "two-sided", Batch: 3, Heads: 12, Queries: 1100, Dim: 64, Left: 64, Right: 64},
	{Name: "diagonal", Batch: 1, Heads: 6, KVHeads: 2, Queries: 130, Dim: 32},
	{Name: "decoding", Batch: 2, Heads: 4, KVHeads: 1, Queries: 3, Keys: 1001, Dim: 128, Left: -700, Right: 998, LSE: true},
	{Name: "first rows empty", Batch: 1, Heads: 2, Queries: 400, Keys: 90, Dim: 80, ValueDim: 96, Left: at.Open, Right: -310, LSE: true},
	{Name: "last rows empty", Batch: 1, Heads: 2, Queries: 500, Keys: 70, Dim: 192, ValueDim: 128, Left: 9, LSE: true},
	{Name: "narrow keys", Batch: 1, Heads: 2, Queries: 150, Dim: 24, ValueDim: 200, Left: 40, Right: at.Open, RunTimeScale: true},
	{Name: "odd sizes", Batch: 2, Heads: 2, Queries: 67, Keys: 45, Dim: 5, ValueDim: 3, Left: at.Open, Right: 7, LSE: true},
	{Name: "unaligned", Batch: 2, Heads: 2, Queries: 99, Dim: 64, ValueDim: 255, Left: 50, Layout: at.Unaligned},
	{Name: "full bias", Batch: 2, Heads: 2, Queries: 210, Dim: 128, Left: at.Open, Right: at.Open, Bias: at.FullBias, LSE: true},
	{Name: "shared bias", Batch: 2, Heads: 4, KVHeads: 2, Queries: 140, Keys: 203, Dim: 64, Left: 30, Right: 70, Bias: at.SharedBias, RunTimeScale: true},
	{Name: "key bias", Batch: 3, Heads: 2, Queries: 160, Dim: 256, Left: at.Open, Bias: at.KeyBias},
	{Name: "turned bias", Batch: 1, Heads: 2, Queries: 77, Keys: 120, Dim: 16, Left: at.Open, Right: at.Open, Bias: at.TurnedBias},
	{Name: "dropout", Batch: 2, Heads: 4, KVHeads: 1, Queries: 320, Dim: 128, Left: 150, Dropout: 0.3, LSE: true},
	{Name: "everything", Batch: 2, Heads: 3, Queries: 190, Keys: 211, Dim: 64, Left: 45, Right: 21, Bias: at.FullBias, Dropout: 0.1, RunTimeScale: true, LSE: true},
	{Name: "many heads", Batch: 2, Heads: 65537, Queries: 1, Dim: 8},
}

// tolerance bounds an output's error, relative to the largest output: a few
// roundings in the 16-bit types, and those of the long sums in the others.
func tolerance(a *plan.Attention) float64 {
	if a.TF32 {
		return 3e-3
	}
	return map[graph.DType]float64{graph.BF16: 8e-3, graph.F16: 1e-3, graph.F32: 2e-6, graph.F64: 1e-14}[a.Q.Buffer.DType]
}

// trial is a step with its inputs, and the kernels that must all compute it.
type trial struct {
	name    string
	step    *plan.Attention
	inputs  func(plantest.Memory) // changes the random inputs; may be nil
	recipes map[string]kernel.Recipe
}

// onBothPaths makes a trial of the kernel that gpu gets, and of the portable one.
func onBothPaths(t testing.TB, gpu kernel.GPU, name string, a *plan.Attention, inputs func(plantest.Memory)) trial {
	t.Helper()
	recipes := map[string]kernel.Recipe{}
	for _, gpu.Hopper = range []bool{gpu.Hopper, false} {
		r := mustRecipe(t, a, gpu)
		recipes[r.Launches[0].Name] = r
	}
	return trial{fmt.Sprint(name, " in ", a.Q.Buffer.DType), a, inputs, recipes}
}

// prepare uploads a trial's inputs, and returns what sampled rows must come to.
func (tr trial) prepare(t testing.TB, rig *kerneltest.Rig, rows int) plantest.Result {
	t.Helper()
	a, m := tr.step, plantest.Random(tr.step, 1)
	m.Fill(a.Q.Buffer, 2, -3, 3) // so that the weights are far from even
	if a.ScaleAt.Buffer != nil {
		m.Tensor(a.ScaleAt.Buffer).Set(a.ScaleAt.Offset, a.Scale)
	}
	if tr.inputs != nil {
		tr.inputs(m)
	}
	reads, _ := a.Buffers()
	for _, b := range reads {
		rig.Upload(b, m[b])
	}
	want, err := plantest.Eval(a, m, rig.State, plantest.Some(rows))
	if err != nil {
		t.Fatal(err)
	}
	return want
}

func (tr trial) verify(t testing.TB, rig *kerneltest.Rig, name string, want plantest.Result) {
	t.Helper()
	_, writes := tr.step.Buffers()
	rig.Poison(writes...)
	rig.Run(tr.recipes[name])
	for _, b := range writes {
		what, bound := "output", tolerance(tr.step)
		if b == tr.step.LSE {
			if what = "LSE"; !tr.step.TF32 {
				bound = min(bound, 1e-5) // no 16-bit rounding enters it
			}
		}
		if e := want.BufferError(b, rig.Read(b).Bytes); e > bound {
			t.Errorf("%s, %s: the %s is off by %.3g, want at most %.3g", tr.name, name, what, e, bound)
		}
	}
}

func (tr trial) free(rig *kerneltest.Rig) {
	reads, writes := tr.step.Buffers()
	for _, b := range slices.Compact(append(reads, writes...)) {
		rig.Free(b)
	}
}

func runTrials(t *testing.T, rig *kerneltest.Rig, trials []trial) {
	t.Helper()
	var all []kernel.Recipe
	for _, tr := range trials {
		for _, r := range tr.recipes {
			all = append(all, r)
		}
	}
	rig.Precompile(all...)
	for _, tr := range trials {
		want := tr.prepare(t, rig, 1500)
		for name := range tr.recipes {
			tr.verify(t, rig, name, want)
		}
		tr.free(rig)
	}
}

func TestShapesOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []trial
	for i, c := range shapes {
		steps := []*plan.Attention{c.Step(graph.BF16), c.Step(graph.F32), c.Step(graph.F64)}
		if i%2 == 1 {
			steps[0] = c.Step(graph.F16)
		}
		if i%6 == 2 {
			steps = append(steps, c.Step(graph.F32))
			steps[3].TF32 = true
		}
		for _, a := range steps {
			trials = append(trials, onBothPaths(t, rig.GPU, c.Name, a, nil))
		}
	}
	runTrials(t, rig, trials)
}

func TestExtremeScoresOnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []trial
	for _, elem := range []graph.DType{graph.F16, graph.F32} {
		c := at.Case{Batch: 1, Heads: 2, Queries: 450, Dim: 64, Left: 300, RunTimeScale: true, LSE: true}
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

		c.Bias = at.SharedBias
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
	runTrials(t, rig, trials)
}

// The cost model picks few tilings for small problems, so this test takes a
// spread of all. Few SMs give each team many items.
func TestTilingsOnGPU(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	gpu := rig.GPU
	gpu.SMs = 6
	var trials []trial
	for _, c := range []at.Case{
		{Name: "ungrouped", Batch: 2, Heads: 3, Queries: 777, Dim: 64, Left: 100, Right: 37, LSE: true},
		{Name: "groups of 12", Batch: 1, Heads: 12, KVHeads: 1, Queries: 500, Dim: 128, Left: at.Open},
		{Name: "groups of 2", Batch: 1, Heads: 4, KVHeads: 2, Queries: 600, Keys: 333, Dim: 256, ValueDim: 232, Left: 200},
		{Name: "modified", Batch: 1, Heads: 3, Queries: 500, Dim: 64, Left: 70, Bias: at.SharedBias, Dropout: 0.2},
	} {
		tr := trial{name: c.Name, step: c.Step(graph.BF16), recipes: map[string]kernel.Recipe{}}
		for i, choice := range tilings(tr.step, gpu) {
			if i%5 == 0 {
				tr.recipes[fmt.Sprintf("%+v", choice)] = choice.recipe(tr.step)
			}
		}
		trials = append(trials, tr)
	}
	runTrials(t, rig, trials)
}
