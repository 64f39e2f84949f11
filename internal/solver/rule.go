// Package solver updates weights from their gradients where they live, with
// the arithmetic of Gorgonia's solvers.
package solver

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/solver/method"
)

// momentsOf is how many tensors of state the method keeps for each weight.
func momentsOf(m method.Method) int {
	return [...]int{method.Vanilla: 0, method.Momentum: 1, method.RMSProp: 1, method.Adam: 2, method.AdamW: 2}[m]
}

// The numbers that change from step to step reach the kernels as a vector, so that nothing recompiles.
const (
	negRate     = iota
	correction1 // 1/(1 - Beta1^step)
	correction2
	shrink // what AdamW leaves of a weight
	numVarying
)

func varying(s method.Settings, step int) [numVarying]float64 {
	return [...]float64{
		negRate:     -s.Rate,
		correction1: 1 / (1 - math.Pow(s.Beta1, float64(step))),
		correction2: 1 / (1 - math.Pow(s.Beta2, float64(step))),
		shrink:      1 - s.Rate*s.WeightDecay,
	}
}

// rule builds the update of one weight.
type rule struct {
	*graph.Builder
	method.Settings
	numbers *graph.Value
	// scalar weights take another path through Gorgonia's solvers, with small differences.
	scalar bool
}

func (r rule) times(x *graph.Value, number int) *graph.Value {
	return r.Op(graph.Mul, x, r.Broadcast(r.Slice(r.numbers, 0, number, 1, 1), x.Shape))
}

func (r rule) blend(old, latest *graph.Value, keep float64) *graph.Value {
	return r.Op(graph.Add, r.Scalar(graph.Mul, old, keep), r.Scalar(graph.Mul, latest, 1-keep))
}

func (r rule) clipped(g *graph.Value) *graph.Value {
	if r.Clip <= 0 {
		return g
	}
	return r.Scalar(graph.Min, r.Scalar(graph.Max, g, -r.Clip), r.Clip)
}

// prepared adds the penalties on x to g, divides by the batch size, and clips.
func (r rule) prepared(g, x *graph.Value) *graph.Value {
	if r.L1 != 0 {
		sign := r.Op(graph.Sign, x)
		if r.scalar { // 0 counts as positive
			sign = r.Op(graph.Select, r.Scalar(graph.Lt, x, 0), sign, r.Fill(x.Type, 1))
		}
		g = r.Op(graph.Add, g, r.Scalar(graph.Mul, sign, r.L1))
	}
	if r.L2 != 0 {
		g = r.Op(graph.Add, g, r.Scalar(graph.Mul, x, r.L2))
	}
	if r.Batch > 1 {
		g = r.Scalar(graph.Mul, g, 1/r.Batch)
	}
	return r.clipped(g)
}

// update returns the new weight and the new moments.
func (r rule) update(w, g *graph.Value, m []*graph.Value) (*graph.Value, []*graph.Value) {
	switch {
	case r.Method == method.Vanilla, r.Method == method.Momentum && r.scalar: // Gorgonia never stores a scalar's velocity
		return r.Op(graph.Add, w, r.times(r.prepared(g, w), negRate)), nil
	case r.Method == method.Momentum:
		// Gorgonia penalizes the velocity, not the weight.
		velocity := r.Op(graph.Add, r.Scalar(graph.Mul, m[0], r.Beta1), r.times(r.prepared(g, m[0]), negRate))
		return r.Op(graph.Add, w, velocity), []*graph.Value{velocity}
	case r.Method == method.RMSProp:
		square := r.blend(m[0], r.Op(graph.Mul, g, g), r.Beta2)
		if !r.scalar {
			g = r.clipped(g)
		}
		change := r.Op(graph.Mul, r.Op(graph.Rsqrt, r.Scalar(graph.Add, square, r.Eps)), r.times(g, negRate))
		if r.L2 != 0 {
			change = r.Op(graph.Sub, change, r.Scalar(graph.Mul, w, r.L2))
		}
		return r.Op(graph.Add, w, change), []*graph.Value{square}
	default:
		g = r.prepared(g, w)
		mean, square := r.blend(m[0], g, r.Beta1), r.blend(m[1], r.Op(graph.Mul, g, g), r.Beta2)
		spread := r.Scalar(graph.Add, r.Op(graph.Sqrt, r.times(square, correction2)), r.Eps)
		if r.Method == method.AdamW {
			w = r.times(w, shrink)
		}
		return r.Op(graph.Add, w, r.Op(graph.Div, r.times(r.times(mean, correction1), negRate), spread)), []*graph.Value{mean, square}
	}
}
