package nn

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// RMSNorm is gain · x / sqrt(mean(x²) + eps) over the last axis. gain has one
// element for each of that axis, as in (D) or (1, D), or is nil.
func RMSNorm(x, gain *G.Node, eps float64) (*G.Node, error) {
	return norm("nn.RMSNorm", x, gain, nil, eps, func(b *graph.Builder, x *graph.Value, axes ...int) (_, _ *graph.Value) {
		return nil, b.Mean(b.Op(graph.Mul, x, x), axes...)
	})
}

// LayerNorm is gain · (x - mean(x)) / sqrt(variance(x) + eps) + bias over the last
// axis. gain and bias have one element for each of that axis, and either may be nil.
func LayerNorm(x, gain, bias *G.Node, eps float64) (*G.Node, error) {
	return norm("nn.LayerNorm", x, gain, bias, eps, irop.Moments)
}

func norm(name string, x, gain, bias *G.Node, eps float64,
	moments func(b *graph.Builder, x *graph.Value, axes ...int) (mean, variance *graph.Value),
) (*G.Node, error) {
	if !(eps >= 0) || math.IsInf(eps, 0) {
		return nil, fmt.Errorf("%s: eps is %v; it must be finite and not negative", name, eps)
	}
	operands, steps := G.Nodes{x}, []graph.Op(nil)
	if gain != nil {
		operands, steps = append(operands, gain), append(steps, graph.Mul)
	}
	if bias != nil {
		operands, steps = append(operands, bias), append(steps, graph.Add)
	}
	body := func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		mean, variance := moments(b, in[0], resolve(b, in[0], -1))
		y := irop.Standardize(b, in[0], mean, variance, eps)
		for i, row := range in[1:] {
			if row.Len() != y.Dim(-1) || row.DType != y.DType {
				b.Fail(fmt.Errorf("for x of type %v, a gain or bias needs %d elements of that dtype, got %v", y.Type, y.Dim(-1), row.Type))
			}
			y = b.Op(steps[i], y, b.Broadcast(b.Reshape(row, row.Len()), y.Shape))
		}
		return y
	}
	return apply(fmt.Sprintf("%s(%v)%v", name, eps, steps), body, operands...)
}
