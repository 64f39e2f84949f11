package attentiontest

import (
	"math"

	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// Poisoned returns the trial with NaN, infinities and huge numbers in its padding, and with NaN
// throughout every third sequence. The reference reads only the pairs that are seen.
func (tr Trial) Poisoned() Trial {
	a, clean := tr.Step, tr.Inputs
	tr.Name += ", poisoned"
	tr.Inputs = func(m plantest.Memory) {
		if clean != nil {
			clean(m)
		}
		queries, keys := poisoner{m, a, a.Sequences.Queries}, poisoner{m, a, a.Sequences.Keys}
		queries.fill(a.Q, a.Heads, a.Queries, a.Dim)
		keys.fill(a.K, a.KVHeads, a.Keys, a.Dim)
		keys.fill(a.V, a.KVHeads, a.Keys, a.ValueDim)
		if tr.Grad != nil {
			queries.fill(tr.Grad.DOut, a.Heads, a.Queries, a.ValueDim)
		}
	}
	return tr
}

// poisoner spoils the tensors whose rows one list of lengths or offsets bounds.
type poisoner struct {
	memory plantest.Memory
	step   *plan.Attention
	bounds *plan.Buffer
}

// at gives what a row is to hold, unless it stays as it is.
func (p poisoner) at(batch, row int) (x float64, spoilt bool) {
	s, bounds := p.step.Sequences, p.memory.Tensor(p.bounds)
	padding := []float64{math.NaN(), math.Inf(1), 3e38, math.Inf(-1)}[row%4]
	if !s.Packed && float64(row) < bounds.At(batch) {
		return math.NaN(), batch%3 == 1
	} else if !s.Packed {
		return padding, true
	}
	for n := range s.Count {
		if float64(row) >= bounds.At(n) && float64(row) < bounds.At(n+1) {
			return math.NaN(), n%3 == 1
		}
	}
	return padding, true
}

func (p poisoner) fill(h plan.Heads, heads, rows, cols int) {
	values := p.memory.Tensor(h.Buffer)
	for n := range p.step.Batch * rows {
		if x, spoilt := p.at(n/rows, n%rows); spoilt {
			for i := range heads * cols {
				values.Set(h.At(n/rows, i/cols, n%rows, i%cols), x)
			}
		}
	}
}
