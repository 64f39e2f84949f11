package plantest

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (e evaluator) row(v plan.View, row, cols int) []float64 {
	return lists.Tabulate(cols, func(col int) float64 { return e.at(v.Buffer, v.At(row, col)) })
}

func (e evaluator) checkLabels(c *plan.CheckLabels) (Result, error) {
	out := Result{}
	for row, label := range mem.As[int64](e.Memory[c.In]) {
		if label >= int64(c.Size) || label < 0 && c.Strict {
			return nil, &plan.IndexError{Step: &plan.Step{Work: c}, Index: label, Size: c.Size, Row: row}
		}
		out.add(c.Out, row, float64(label))
	}
	return out, nil
}

func (e evaluator) crossEntropy(c *plan.CrossEntropy) Result {
	return e.rows(Result{}, c.Rows, func(row int, out Result) {
		logits, label := e.row(c.Logits, row, c.Cols), e.row(c.Labels, row, 1)[0]
		shift, sum, loss := max(slices.Max(logits), -math.MaxFloat64), 0.0, 0.0
		for _, x := range logits {
			sum += math.Exp(x - shift)
		}
		for col, x := range logits {
			target, logarithm, dx := c.Smoothing/float64(c.Cols), x-shift-math.Log(max(sum, 0.5)), 0.0
			if float64(col) == label {
				target += 1 - c.Smoothing
			}
			if label >= 0 && target != 0 {
				loss -= target * logarithm
			}
			if c.Gradient.Buffer == nil {
				continue
			}
			if label >= 0 {
				dx = (math.Exp(logarithm) - target) * e.at(c.Upstream.Buffer, c.Upstream.At(row, 0))
			}
			out.add(c.Gradient.Buffer, c.Gradient.At(row, col), dx)
		}
		if c.Losses.Buffer != nil {
			out.add(c.Losses.Buffer, c.Losses.At(row, 0), loss)
		}
	})
}

func (e evaluator) topK(t *plan.TopK) Result {
	return e.rows(Result{}, t.Rows, func(row int, out Result) {
		values, order := e.row(t.In, row, t.Cols), lists.Iota(t.Cols)
		slices.SortStableFunc(order, func(i, j int) int { return graph.Descending(values[i], values[j]) })
		for rank, col := range order[:t.K] {
			if out.add(t.Columns.Buffer, t.Columns.At(row, rank), float64(col)); t.Values.Buffer != nil {
				out.add(t.Values.Buffer, t.Values.At(row, rank), values[col])
			}
		}
	})
}
