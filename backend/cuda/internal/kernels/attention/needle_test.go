package attention

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// haystack has one head, whose number of keys is given at run time.
var haystack = plantest.Attention{Batch: 1, Heads: 1, Queries: 16, Keys: 1 << 17, Dim: 128, Left: plantest.Open, Right: plantest.Open, Padded: true}

// hideNeedles fills a's operands with normal numbers, and gives each column of V a mean
// of its own, as a trained model's have. Each query's needle is a key equal to it. They lie
// at even steps through the first n keys, and among 2^17 draw about a quarter of the weight.
func hideNeedles(a *plan.Attention, n int) plantest.Memory {
	m := plantest.Memory{}
	q, k, v := m.Tensor(a.Q.Buffer), m.Tensor(a.K.Buffer), m.Tensor(a.V.Buffer)
	kerneltest.Parallel(n, func(key int) {
		for i := key * a.Dim; i < (key+1)*a.Dim; i++ {
			k.Set(i, kerneltest.Normal(1, i))
			v.Set(i, kerneltest.Normal(2, i)+kerneltest.Normal(3, i%a.Dim))
		}
	})
	for query := range a.Queries {
		for col := range a.Dim {
			x := kerneltest.Normal(4, query*a.Dim+col)
			q.Set(a.Q.At(0, 0, query, col), x)
			k.Set(a.K.At(0, 0, (2*query+1)*n/(2*a.Queries), col), x)
		}
	}
	m.Tensor(a.Sequences.Queries).Set(0, float64(a.Queries))
	m.Tensor(a.Sequences.Keys).Set(0, float64(n))
	return m
}

// quantize adds to m the operands of narrow: the first n rows of those of wide, under current scaling.
func quantize(m plantest.Memory, wide, narrow *plan.Attention, n int) {
	for i, pair := range [][2]plan.Heads{{wide.Q, narrow.Q}, {wide.K, narrow.K}, {wide.V, narrow.V}} {
		from, to, largest := m.Tensor(pair[0].Buffer), m.Tensor(pair[1].Buffer), 0.0
		for j := range min(n*wide.Dim, from.Len()) {
			largest = max(largest, math.Abs(from.At(j)))
		}
		for j := range min(n*wide.Dim, from.Len()) {
			to.Set(j, from.At(j)*mem.MaxE4M3/largest)
		}
		m.Tensor(narrow.DescaleQ.Buffer).Set(i, largest/mem.MaxE4M3)
	}
}

// retrieve is the result in float64. Unlike plantest it reads each key once, which is far quicker.
func retrieve(m plantest.Memory, a *plan.Attention, n int) []float64 {
	q, out, totals := m.Tensor(a.Q.Buffer).Float64s(), make([]float64, a.Out.Buffer.Len), make([]float64, a.Queries)
	k, v, key, value := m.Tensor(a.K.Buffer), m.Tensor(a.V.Buffer), make([]float64, a.Dim), make([]float64, a.Dim)
	for j := range n {
		for c := range key {
			key[c], value[c] = k.At(j*a.Dim+c), v.At(j*a.Dim+c)
		}
		for i := range totals {
			score := 0.0
			for c, x := range key {
				score += x * q[i*a.Dim+c]
			}
			weight := math.Exp(a.Scale * score)
			totals[i] += weight
			for c, x := range value {
				out[i*a.Dim+c] += weight * x
			}
		}
	}
	for i := range out {
		out[i] /= totals[i/a.Dim]
	}
	return out
}

// The log of this test is the data of docs/img/needle.svg.
func TestNeedleInAHaystackOnGPU(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	wide, promoted := haystack.Step(graph.BF16), haystack.FP8(graph.BF16, plan.DefaultPromote)
	promoted.Sequences = wide.Sequences
	single := *promoted
	single.Promote = 0
	steps, recipes := []*plan.Attention{wide, promoted, &single}, []kernel.Recipe{}
	for _, a := range steps {
		recipes = append(recipes, families.MustRecipe(t, a, rig.GPU))
	}
	rig.Precompile(recipes...)
	for n := 1024; n <= haystack.Keys; n *= 2 {
		m := hideNeedles(wide, n)
		want := retrieve(m, wide, n)
		quantize(m, wide, promoted, n)
		for b, data := range m {
			rig.Upload(b, data)
		}
		var off [3]float64
		for i, a := range steps {
			rig.Run(recipes[i])
			off[i] = kerneltest.RelativeError(rig.Read(a.Out.Buffer).Float64s(), want)
		}
		t.Logf("needle keys=%d bf16=%.4g promoted=%.4g unpromoted=%.4g", n, off[0], off[1], off[2])
		// Rounding V to E4M3 alone costs 0.027.
		const bf16Bound, fp8Bound = 0.005, 0.05
		if off[0] > bf16Bound || off[1] > fp8Bound {
			t.Errorf("%d keys: the errors are %.3g in bf16 and %.3g in FP8, want at most %g and %g", n, off[0], off[1], bf16Bound, fp8Bound)
		}
		if n == haystack.Keys && off[2] < 4*fp8Bound {
			t.Errorf("without promotion the error is only %.3g, so this test would not notice its loss", off[2])
		}
	}
}
