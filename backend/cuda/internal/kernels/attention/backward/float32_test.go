package backward

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func TestSplitKernelCompilesWithoutSpills(t *testing.T) {
	g := plantest.Attention{Batch: 4, Heads: 12, Queries: 256, Dim: 64, Left: plantest.Open, Layout: plantest.PackedQKV}.Grad(graph.F32)
	r := families.MustRecipe(t, g, kerneltest.H100)
	if got, want := at.LaunchNames(r), "grad_stats grad_split"; got != want {
		t.Errorf("got the launches %q, want %q", got, want)
	}
	kerneltest.Compile(t, kerneltest.H100, r)
}

func TestSplitTilingsOnGPU(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	rig.GPU.SMs = 7 // for several sections, of which the last is short
	var trials []at.Trial
	for _, c := range []plantest.Attention{
		{Name: "wide", Batch: 1, Heads: 6, KVHeads: 2, Queries: 330, Keys: 400, Dim: 128, ValueDim: 72, Left: 150, Right: 9},
		{Name: "padded", Batch: 5, Heads: 2, KVHeads: 1, Queries: 300, Dim: 64, Left: plantest.Open, Padded: true, Dropout: 0.2, Sinks: true},
		{Name: "packed", Batch: 1, Heads: 3, Queries: 500, Dim: 37, Layout: plantest.Unaligned, Left: plantest.Open, Sequences: 7, Bias: plantest.SharedBias, Score: plantest.Softcap},
	} {
		g := c.Grad(graph.F32)
		if c.Bias != plantest.NoBias {
			plantest.WithDBias(g)
		}
		tr, p := trialOf(t, rig.GPU, c.Name, g), problemOf(g)
		for _, choice := range attention.SplitTilings(&g.Attention, rig.GPU, g.Queries, true) {
			tr.Recipes[choice.Name()] = kerneltest.MustRecipe(rig.GPU, func(s *codegen.Sequence) { addSplit(s, p, choice) })
		}
		if g.Deterministic = true; g.Sequences != nil {
			tr = tr.Poisoned()
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}

func TestEndsOfFloat32OnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	g := plantest.Attention{Batch: 1, Heads: 2, Queries: 100, Dim: 64, Left: plantest.Open, Right: plantest.Open}.Grad(graph.F32)
	var trials []at.Trial
	for name, inputs := range at.Extremes(&g.Attention, g.DOut) {
		gpu := rig.GPU
		for _, gpu.Features = range []arch.Features{gpu.Features, {}} {
			if !gpu.WGMMA && name == at.FarScores { // delta's rounding is then multiplied by huge keys
				continue
			}
			tr, r := trialOf(t, gpu, name, g), families.MustRecipe(t, g, gpu)
			tr.Inputs, tr.Recipes[at.LaunchNames(r)] = inputs, r
			trials = append(trials, tr)
		}
	}
	at.Run(t, rig, trials)
}

// unfused gives Out, dQ, dK and dV of one head as separate products and a softmax do, with each sum a chain of multiply-adds in T.
func unfused[T float32 | float64](a *plan.Attention, q, k, v, dOut graph.Tensor) [4][]float64 {
	type matrix [][]T
	of := func(rows, cols int, at func(i, j int) T) matrix {
		m := make(matrix, rows)
		for i := range m {
			m[i] = make([]T, cols)
			for j := range cols {
				m[i][j] = at(i, j)
			}
		}
		return m
	}
	dot := func(x, y []T) (sum T) {
		for i := range x {
			sum = T(float64(x[i])*float64(y[i]) + float64(sum))
		}
		return sum
	}
	nt := func(x, y matrix) matrix { return of(len(x), len(y), func(i, j int) T { return dot(x[i], y[j]) }) }
	t := func(x matrix) matrix { return of(len(x[0]), len(x), func(i, j int) T { return x[j][i] }) }
	load := func(x graph.Tensor) matrix {
		return of(x.Len()/a.Dim, a.Dim, func(i, j int) T { return T(x.At(i*a.Dim + j)) })
	}
	mq, mk, mv, dy := load(q), load(k), load(v), load(dOut)
	p, ds := nt(mq, mk), nt(dy, mv)
	for i, row := range p {
		seen, top, sum, delta := row[:min(i+a.Hi+1, a.Keys)], T(math.Inf(-1)), 0.0, 0.0
		clear(row[len(seen):])
		for j := range seen {
			seen[j] *= T(a.Scale)
			top = max(top, seen[j])
		}
		for j := range seen { // a softmax sums pairwise, and so almost exactly
			seen[j] = T(math.Exp(float64(seen[j] - top)))
			sum += float64(seen[j])
		}
		for j := range seen {
			seen[j] /= T(sum)
			delta += float64(seen[j] * ds[i][j])
		}
		for j := range row {
			ds[i][j] = row[j] * (ds[i][j] - T(delta)) * T(a.Scale)
		}
	}
	var results [4][]float64
	for n, m := range []matrix{nt(p, t(mv)), nt(ds, t(mk)), nt(t(ds), t(mq)), nt(t(p), t(dy))} {
		for _, row := range m {
			for _, x := range row {
				results[n] = append(results[n], float64(x))
			}
		}
	}
	return results
}

func TestFloat32IsAsAccurateAsTheUnfusedGraphOnGPU(t *testing.T) {
	const q, k, v, dOut = 0, 1, 2, 3
	// Each kind changes a normal x, of an operand's row and column.
	kinds := map[string]func(operand, row, col int, x float64) float64{
		"normal":   func(_, _, _ int, x float64) float64 { return x },
		"positive": func(_, _, _ int, x float64) float64 { return math.Abs(x) },
		"cancelling": func(operand, row, col int, x float64) float64 {
			return x + 4*[]float64{q: 1, k: float64(1 - col%2*2), v: float64(1 - row%2*2), dOut: float64(1 - (row+col)%2*2)}[operand]
		},
		"wide": func(operand, _, col int, x float64) float64 {
			return math.Ldexp(x, []int{q: 1, k: -1, v: 1, dOut: -1}[operand]*(col*7%61-30))
		},
	}
	rig := kerneltest.OpenHopper(t)
	for _, c := range []plantest.Attention{
		{Name: "causal", Queries: 256, Dim: 64},
		{Name: "many keys", Queries: 17, Keys: 4096, Dim: 64, Right: plantest.Open},
		{Name: "many queries", Queries: 512, Keys: 64, Dim: 128, Right: plantest.Open},
	} {
		c.Batch, c.Heads, c.Left = 1, 1, plantest.Open
		g := c.Grad(graph.F32)
		for kind, change := range kinds {
			var in [4]graph.Tensor
			for n, h := range []plan.Heads{g.Q, g.K, g.V, g.DOut} {
				in[n] = rig.Fill(h.Buffer, func(i int) float64 { return change(n, i/c.Dim, i%c.Dim, kerneltest.Normal(uint64(n), i)) })
			}
			want, plain := unfused[float64](&g.Attention, in[q], in[k], in[v], in[dOut]), unfused[float32](&g.Attention, in[q], in[k], in[v], in[dOut])
			rig.Run(forwardFamilies.MustRecipe(t, &g.Attention, rig.GPU))
			rig.Run(families.MustRecipe(t, g, rig.GPU))
			for n, h := range []plan.Heads{g.Out, g.DQ, g.DK, g.DV} {
				got, stored := make([]float64, len(want[n])), rig.Read(h.Buffer)
				for i := range got {
					got[i] = stored.At(i)
				}
				e, bound := kerneltest.RelativeError(got, want[n]), kerneltest.RelativeError(plain[n], want[n])
				t.Logf("%s, %s: result %d has %.2f of the unfused graph's error", c.Name, kind, n, e/bound)
				if !(e <= bound) {
					t.Errorf("%s, %s: result %d is off by %.2g, and the unfused graph's by %.2g", c.Name, kind, n, e, bound)
				}
			}
		}
	}
}
