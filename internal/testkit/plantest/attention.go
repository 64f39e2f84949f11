package plantest

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// position names a query or a key.
type position struct{ batch, head, row int }

// nth is position number n among heads of the given length.
func nth(n, heads, length int) position {
	return position{n / length / heads, n / length % heads, n % length}
}

// key is key j as query q's head sees it.
func key(a *plan.Attention, q position, j int) position {
	return position{q.batch, q.head / (a.Heads / a.KVHeads), j}
}

func number(a *plan.Attention, q position) int { return (q.batch*a.Heads+q.head)*a.Queries + q.row }

func (e evaluator) vector(h plan.Heads, p position, n int) []float64 {
	t := graph.Tensor{Type: graph.Type{DType: h.Buffer.DType}, Bytes: e.Memory[h.Buffer]}
	v := make([]float64, n)
	for c := range v {
		v[c] = t.At(h.At(p.batch, p.head, p.row, c))
	}
	return v
}

// descaled is a row of an operand, times its descale if it has one.
func (e evaluator) descaled(h, descale plan.Heads, p position, n int) []float64 {
	v := e.vector(h, p, n)
	if descale.Buffer != nil {
		factor := e.vector(descale, p, 1)[0]
		for c := range v {
			v[c] *= factor
		}
	}
	return v
}

// fillDescales makes the descales of a positive, and near 1.
func (m Memory) fillDescales(a *plan.Attention, seed uint64) {
	for i, d := range []plan.Heads{a.DescaleQ, a.DescaleK, a.DescaleV} {
		if d.Buffer != nil {
			m.Fill(d.Buffer, seed+uint64(i), 0.4, 2)
		}
	}
}

func (r Result) addVector(h plan.Heads, p position, v []float64) {
	for c, x := range v {
		r.add(h.Buffer, h.At(p.batch, p.head, p.row, c), x)
	}
}

func dot(x, y []float64) float64 {
	sum := 0.0
	for i := range x {
		sum += x[i] * y[i]
	}
	return sum
}

func (e evaluator) scale(a *plan.Attention) float64 {
	if a.ScaleAt.Buffer != nil {
		return e.at(a.ScaleAt.Buffer, a.ScaleAt.Offset)
	}
	return a.Scale
}

// score returns what enters the softmax, and its derivative by the product of query and key.
func (e evaluator) score(a *plan.Attention, q position, j int) (s, slope float64) {
	slope = e.scale(a)
	scaled := slope * dot(e.descaled(a.Q, a.DescaleQ, q, a.Dim), e.descaled(a.K, a.DescaleK, key(a, q, j), a.Dim))
	if s = scaled; a.Score != nil {
		values := e.values(&a.Score.Loop, number(a, q), []int{j}, func(plan.Kind, int) float64 { return scaled })
		s, slope = values[a.Score.Value][0], slope*values[a.Score.Slope][0]
	}
	if a.Bias.Buffer != nil {
		s += e.at(a.Bias.Buffer, a.Bias.At(q.batch, q.head, q.row, j))
	}
	return s, slope
}

// kept is what dropout multiplies a weight by.
func (e evaluator) kept(a *plan.Attention, q position, j int) float64 {
	switch d := a.Dropout; {
	case d.Scale == 0:
		return 1
	case e.random.Keep(d.Ordinal, uint64(a.Numbers().At(number(a, q), j)), d.Threshold):
		return d.Scale
	}
	return 0
}

// attention rounds no weight, so in FP8 that rounding counts as a kernel's error.
func (e evaluator) attention(a *plan.Attention) Result {
	return e.rows(Result{}, a.Batch*a.Heads*a.Queries, func(n int, out Result) {
		q := nth(n, a.Heads, a.Queries)
		from, to := e.visible(a, q)
		scores := make([]float64, to-from)
		for j := range scores {
			scores[j], _ = e.score(a, q, from+j)
		}
		if a.Sinks != nil {
			scores = append(scores, e.at(a.Sinks, q.head))
		}
		sum, lse := make([]float64, a.ValueDim), reduce(plan.RowMax, scores)
		if largest := lse; !math.IsInf(largest, -1) {
			total := 0.0
			for _, s := range scores {
				total += math.Exp(s - largest)
			}
			for j, s := range scores[:to-from] {
				weight := math.Exp(s-largest) / total * e.kept(a, q, from+j)
				addScaled(sum, weight, e.descaled(a.V, a.DescaleV, key(a, q, from+j), a.ValueDim))
			}
			lse = largest + math.Log(total)
		}
		out.addVector(a.Out, q, sum)
		if a.LSE != nil {
			out.add(a.LSE, n, lse)
		}
	})
}

// pair returns a weight after dropout, and the gradients of its bias and of the
// product of its query and key. Like the kernels, it trusts the stored Out and LSE.
func (e evaluator) pair(g *plan.AttentionGrad, q position, j int) (weight, dBias, grad float64) {
	a := &g.Attention
	lse := e.at(a.LSE, number(a, q))
	if math.IsInf(lse, -1) {
		return 0, 0, 0
	}
	s, slope := e.score(a, q, j)
	p, kept := math.Exp(s-lse), e.kept(a, q, j)
	dOut := e.vector(g.DOut, q, a.ValueDim)
	dp := kept * dot(dOut, e.vector(a.V, key(a, q, j), a.ValueDim))
	dBias = p * (dp - dot(dOut, e.vector(a.Out, q, a.ValueDim)))
	return p * kept, dBias, slope * dBias
}

func (e evaluator) attentionGrad(g *plan.AttentionGrad) Result {
	a := &g.Attention
	out := e.rows(Result{}, a.Batch*a.Heads*a.Queries, func(n int, out Result) {
		q, dq := nth(n, a.Heads, a.Queries), make([]float64, a.Dim)
		dBias := make([]float64, a.Keys)
		for j, to := e.visible(a, q); j < to; j++ {
			var grad float64
			_, dBias[j], grad = e.pair(g, q, j)
			addScaled(dq, grad, e.vector(a.K, key(a, q, j), a.Dim))
		}
		out.addVector(g.DQ, q, dq)
		if g.DBias != nil {
			out.addVector(plan.Heads{Buffer: g.DBias, Offset: n * a.Keys, Stride: [4]int{3: 1}}, q, dBias)
		}
	})
	group := a.Heads / a.KVHeads
	return e.rows(out, a.Batch*a.KVHeads*a.Keys, func(n int, out Result) {
		k := nth(n, a.KVHeads, a.Keys)
		dk, dv := make([]float64, a.Dim), make([]float64, a.ValueDim)
		for head := k.head * group; head < (k.head+1)*group; head++ {
			for i := range a.Queries {
				q := position{k.batch, head, i}
				if from, to := e.visible(a, q); k.row < from || k.row >= to {
					continue
				}
				weight, _, grad := e.pair(g, q, k.row)
				addScaled(dk, grad, e.vector(a.Q, q, a.Dim))
				addScaled(dv, weight, e.vector(g.DOut, q, a.ValueDim))
			}
		}
		out.addVector(g.DK, k, dk)
		out.addVector(g.DV, k, dv)
	})
}
