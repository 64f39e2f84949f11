package rules

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Activations recognizes GELU, SiLU and ReLU. An Activate node can be a gate,
// and its gradient reads only its operand instead of every intermediate.
var Activations = []*match.Rule{
	{Name: "activation", Match: match.Op(graph.Div, anyX, match.Op(graph.Add, match.Op(graph.Exp, anyY), match.Any("one"))), Rewrite: logistic},
	{Name: "activation", Match: match.OneOf(graph.Mul, graph.Div, graph.Add), Rewrite: activation, Shared: true, Explains: true},
	{Name: "activation", Match: match.OneOf(graph.Mul, graph.Div), Rewrite: lateHalf, Explains: true},
	simplify("activation", match.Op(graph.Max, anyX, anyY), func(m *match.Match) *graph.Value {
		switch x, y := m.Value("x"), m.Value("y"); { // the first operand gets the gradient of a tie
		case m.Scored(m.Root):
		case x.Node.Op != graph.Fill && isZero(m, y):
			return activate(m.B, x, graph.ReLU.Standard())
		case y.Node.Op != graph.Fill && isZero(m, x):
			return activate(m.B, y, graph.ReLUFlat.Standard())
		}
		return nil
	}),
}

func activate(b *graph.Builder, z *graph.Value, act graph.Act) *graph.Value {
	return b.With(graph.Activate, graph.Attrs{Act: act}, z)
}

var zero, one = probe.Exactly(0), probe.Exactly(1)

func isZero(m *match.Match, v *graph.Value) bool {
	x, ok := m.Inputs.Uniform(v, zero)
	return ok && math.Float64bits(x) == 0
}

// near allows for a constant that was rounded to three digits.
func near(x, want float64) bool { return math.Abs(x/want-1) < 0.01 }

// tidy undoes the last digit's error that multiplying out a standard constant leaves.
func tidy(x, standard float64) float64 {
	if math.Abs(x-standard) < 1e-15*standard {
		return standard
	}
	return x
}

// geluNumbers are the values, up to sign, that the spellings of GELU are made of.
var geluNumbers = probe.Numbers{Name: "gelu", Contains: func(x float64) bool {
	g := graph.GELUTanh.Standard()
	return slices.ContainsFunc([]float64{
		0.5, 1, 2, g.Inner, g.Cubic, g.Inner * g.Cubic, 1 / g.Inner, math.Sqrt2, 1 / math.Sqrt2, math.Pi, 2 / math.Pi,
	}, func(want float64) bool { return near(math.Abs(x), want) })
}}

// logistic writes x / (1 + exp(y)) as x * sigmoid(-y).
func logistic(m *match.Match) *graph.Value {
	if c, _ := m.Inputs.Uniform(m.Value("one"), one); c != 1 {
		return nil
	}
	return m.B.Op(graph.Mul, m.Value("x"), m.B.Op(graph.Sigmoid, m.B.Op(graph.Neg, m.Value("y"))))
}

// argument returns the operand through which an activation's z would reach a
// curve, or nil if the node is no curve.
func argument(n *graph.Node) *graph.Value {
	switch n.Op {
	case graph.Tanh, graph.Erf, graph.Sigmoid, graph.Ge, graph.Gt:
		return n.In[0]
	case graph.Le, graph.Lt:
		return n.In[1]
	}
	return nil
}

// activation looks for a curve near the root, and for a z that both the curve and the root use.
func activation(m *match.Match) *graph.Value {
	around := nearby(m.Root)
	for _, curve := range around {
		arg := argument(curve.Node)
		if arg == nil {
			continue
		}
		for _, z := range nearby(arg) {
			if z.Node.Op == graph.Fill || !slices.Contains(around, z) || m.Scored(z) {
				continue
			}
			// A trial with 1 for each input keeps guards and remarks off what only looks like an activation from afar.
			trial := func(*graph.Value) (float64, bool) { return 1, true }
			if _, ok := expand(m, z, curve, trial); !ok {
				continue
			}
			m.Concerns(curve.Node)
			if f, ok := expand(m, z, curve, func(v *graph.Value) (float64, bool) { return m.Inputs.Uniform(v, geluNumbers) }); ok {
				return f.build(m)
			}
			if curve.Node.Op == graph.Tanh || curve.Node.Op == graph.Erf {
				return m.Decline("an input in place of a GELU constant is trained, or holds no such constant")
			}
		}
	}
	return nil
}

// formula is the root as outer(z, curve) * rest, where the curve is applied to inner(z).
type formula struct {
	z, curve     *graph.Value
	outer, inner polynomial
	rest         []factor
	nodes        []*graph.Node
}

var (
	linearTerm = monomial{z: 1}
	cubicTerm  = monomial{z: 3}
	gatedTerm  = monomial{z: 1, curve: 1}
)

// expand reports whether the root has the terms of an activation, whatever their coefficients.
func expand(m *match.Match, z, curve *graph.Value, constant func(*graph.Value) (float64, bool)) (formula, bool) {
	e := &expander{z: z, curve: curve, constant: constant}
	f := formula{z: z, curve: curve, outer: polynomial{{}: 1}, inner: e.expand(argument(curve.Node))}
	factors, opened := factorsOf(m, z)
	for _, x := range factors {
		if x.divides || !e.varies(x.value) {
			f.rest = append(f.rest, x)
		} else {
			f.outer = f.outer.times(e.expand(x.value))
		}
	}
	f.nodes = slices.Concat(opened, []*graph.Node{curve.Node}, e.nodes)
	switch curve.Node.Op {
	case graph.Tanh:
		return f, f.outer.has(linearTerm, gatedTerm) && f.inner.has(linearTerm, cubicTerm)
	case graph.Erf:
		return f, f.outer.has(linearTerm, gatedTerm) && f.inner.has(linearTerm)
	}
	return f, f.outer.has(gatedTerm) && f.inner.has(linearTerm)
}

// build returns the root as an Activate node times the rest, if the coefficients are right.
func (f formula) build(m *match.Match) *graph.Value {
	n, scale, inner := f.curve.Node, f.outer[gatedTerm], f.inner[linearTerm]
	var act graph.Act
	switch n.Op {
	case graph.Tanh, graph.Erf:
		if f.outer[linearTerm] != scale {
			return m.Decline("GELU needs 1 + %s, and this is %.4g + %[1]s", n.Op, f.outer[linearTerm]/scale)
		}
		act, scale = graph.Act{Kind: graph.GELUErf, Outer: scale, Inner: inner}, 1
		if n.Op == graph.Tanh {
			act.Kind, act.Cubic = graph.GELUTanh, f.inner[cubicTerm]/inner
		}
		if !moderate(act.Outer) || !moderate(inner) || n.Op == graph.Tanh && !moderate(act.Cubic) {
			return nil
		}
		act.Inner, act.Cubic = tidy(act.Inner, act.Kind.Standard().Inner), tidy(act.Cubic, act.Kind.Standard().Cubic)
	case graph.Sigmoid:
		if inner != 1 {
			return m.Decline("SiLU needs sigmoid(z), and this is sigmoid(%.4g·z)", inner)
		}
		act.Kind = graph.SiLU
	default:
		threshold := n.In[0]
		if threshold == argument(n) {
			threshold = n.In[1]
		}
		if argument(n) != f.z || !isZero(m, threshold) {
			return nil
		}
		if act.Kind = graph.ReLUProduct; n.Op == graph.Gt || n.Op == graph.Lt {
			act.Kind = graph.ReLUFlatProduct
		}
	}
	m.Absorb(f.nodes...)
	out := m.Merge(activate(m.B, f.z, act))
	if scale != 1 {
		out = m.B.Scalar(graph.Mul, out, scale)
	}
	return times(m.B, out, f.rest)
}

// lateHalf moves a GELU's factor of one half into it, wherever in the product it stands.
func lateHalf(m *match.Match) *graph.Value {
	factors, opened := factorsOf(m, nil)
	for i, gelu := range factors {
		node, _ := view.Peel(gelu.value, view.Reshapes)
		act := node.Node.Act
		if node.Node.Op != graph.Activate || gelu.divides || act.Outer == 0 || near(act.Outer, 0.5) {
			continue
		}
		for j, half := range factors {
			if j == i || view.Extent(half.value).Len() > 1 && half.value.Node.Op != graph.Input {
				continue
			}
			c, _ := m.Inputs.Uniform(half.value, geluNumbers)
			if half.divides {
				c = 1 / c
			}
			if near(act.Outer*c, 0.5) {
				m.Absorb(append(opened, gelu.value.Node, node.Node)...)
				act.Outer *= c
				out := m.Merge(activate(m.B, node.Node.In[0], act))
				return times(m.B, m.B.Reshape(out, m.Root.Shape...), without(factors, i, j))
			}
		}
	}
	return nil
}
