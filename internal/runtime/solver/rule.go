package solver

import (
	"cmp"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// momentsOf is how many tensors of state the method keeps for each weight.
func momentsOf(m method.Method) int {
	return [...]int{method.Momentum: 1, method.RMSProp: 1, method.Adam: 2, method.AdamW: 2, method.AdaGrad: 1, method.BarzilaiBorwein: 0}[m]
}

// Every setting reaches the kernels in a vector of numbers, so that nothing recompiles.
const (
	negRate = iota
	beta1
	rest1 // 1 - beta1
	beta2
	rest2
	eps
	correction1 // 1/(1 - beta1^step)
	correction2
	shrink // what AdamW leaves of a weight
	l1
	l2
	perSample // 1 over the batch size
	clip
	negClip
	scale
	numVarying
)

func varying(s method.Settings, step int) [numVarying]float64 {
	if s.Clip <= 0 {
		s.Clip = math.Inf(1)
	}
	return [...]float64{
		negRate: -s.Rate, beta1: s.Beta1, rest1: 1 - s.Beta1, beta2: s.Beta2, rest2: 1 - s.Beta2, eps: s.Eps,
		correction1: 1 / (1 - math.Pow(s.Beta1, float64(step))),
		correction2: 1 / (1 - math.Pow(s.Beta2, float64(step))),
		shrink:      1 - s.Rate*s.WeightDecay,
		l1:          s.L1, l2: s.L2, perSample: 1 / max(s.Batch, 1), clip: s.Clip, negClip: -s.Clip, scale: cmp.Or(s.Scale, 1),
	}
}

// formula is all that the code of an update takes from the settings.
type formula struct {
	method method.Method
	// bare leaves out penalties, the batch size, scaling and clipping.
	bare bool
}

// rule builds the update of one weight.
type rule struct {
	*graph.Builder
	formula
	numbers *graph.Value
	// scalar weights take another path through Gorgonia's solvers, with small differences.
	scalar bool
}

func (r rule) with(op graph.Op, x *graph.Value, number int) *graph.Value {
	return r.Op(op, x, r.Broadcast(r.Slice(r.numbers, 0, number, 1, 1), x.Shape))
}

func (r rule) times(x *graph.Value, number int) *graph.Value { return r.with(graph.Mul, x, number) }

func (r rule) blend(old, latest *graph.Value, keep, rest int) *graph.Value {
	return r.Op(graph.Add, r.times(old, keep), r.times(latest, rest))
}

func (r rule) clipped(g *graph.Value) *graph.Value {
	if r.bare {
		return g
	}
	return r.with(graph.Min, r.with(graph.Max, g, negClip), clip)
}

// prepared adds the penalties on w to g, divides by the batch size, and clips.
func (r rule) prepared(g, w *graph.Value) *graph.Value {
	if r.bare {
		return g
	}
	sign := r.Op(graph.Sign, w)
	if r.scalar { // 0 counts as positive
		sign = r.Op(graph.Select, r.Scalar(graph.Lt, w, 0), sign, r.Fill(w.Type, 1))
	}
	g = r.Op(graph.Add, r.Op(graph.Add, g, r.times(sign, l1)), r.penalty(w))
	return r.clipped(r.times(g, perSample))
}

// penalty is w times L2. It is 0 without L2, even for an infinite weight such as a learned mask's.
func (r rule) penalty(w *graph.Value) *graph.Value {
	ones := r.Fill(w.Type, 1)
	return r.Op(graph.Select, r.times(ones, l2), r.times(w, l2), r.Fill(w.Type, 0))
}

// update returns the new weight and the new moments.
func (r rule) update(w, g *graph.Value, m []*graph.Value) (*graph.Value, []*graph.Value) {
	if !r.bare {
		g = r.times(g, scale)
	}
	switch r.method {
	case method.Vanilla, method.BarzilaiBorwein:
		return r.Op(graph.Add, w, r.times(r.prepared(g, w), negRate)), nil
	case method.Momentum:
		velocity := r.blend(m[0], r.prepared(g, w), beta1, negRate)
		return r.Op(graph.Add, w, velocity), []*graph.Value{velocity}
	case method.RMSProp, method.AdaGrad:
		square := r.Op(graph.Add, m[0], r.Op(graph.Mul, g, g))
		if r.method == method.RMSProp {
			square = r.blend(m[0], r.Op(graph.Mul, g, g), beta2, rest2)
		}
		if !r.scalar {
			g = r.clipped(g)
		}
		change := r.Op(graph.Mul, r.Op(graph.Rsqrt, r.with(graph.Add, square, eps)), r.times(g, negRate))
		if !r.bare {
			change = r.Op(graph.Sub, change, r.penalty(w))
		}
		return r.Op(graph.Add, w, change), []*graph.Value{square}
	default:
		g = r.prepared(g, w)
		mean, square := r.blend(m[0], g, beta1, rest1), r.blend(m[1], r.Op(graph.Mul, g, g), beta2, rest2)
		spread := r.with(graph.Add, r.Op(graph.Sqrt, r.times(square, correction2)), eps)
		if r.method == method.AdamW {
			w = r.times(w, shrink)
		}
		return r.Op(graph.Add, w, r.Op(graph.Div, r.times(r.times(mean, correction1), negRate), spread)), []*graph.Value{mean, square}
	}
}
