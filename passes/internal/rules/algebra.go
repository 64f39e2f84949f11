// Package rules holds the rewrite rules, as tables for the pattern engine.
//
// A rule keeps the mathematics, gradients included, and does not lose a NaN, an
// infinity, an overflow or the sign of a zero: x*0, x-x, x+0 and 0-x stay, and x/c becomes
// a product only where that is exact. Sums may change their order, and a fusion may be more accurate.
package rules

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
)

// simplify returns a rule that is worth applying even if the nodes it matches stay in use.
func simplify(name string, p match.Pattern, rewrite func(m *match.Match) *graph.Value) *match.Rule {
	return &match.Rule{Name: name, Match: p, Rewrite: rewrite, Shared: true}
}

// becomes builds op on the named values.
func becomes(op graph.Op, names ...string) func(m *match.Match) *graph.Value {
	return func(m *match.Match) *graph.Value { return m.B.Op(op, lists.Map(names, m.Value)...) }
}

func justX(m *match.Match) *graph.Value { return m.Value("x") }

var (
	anyX, anyY = match.Any("x"), match.Any("y")
	constant   = match.OneOf(graph.Fill).As("c")
	// minusZero is what a sum ignores, since -0 + 0 is 0.
	minusZero = math.Copysign(0, -1)
)

// Algebra removes arithmetic that does nothing, and writes the rest one way.
var Algebra = []*match.Rule{
	simplify("identity", match.Either(
		match.Op(graph.Mul, anyX, match.Number(1)), match.Op(graph.Div, anyX, match.Number(1)),
		match.Op(graph.Add, anyX, match.Number(minusZero)), match.Op(graph.Sub, anyX, match.Number(0)),
		match.Op(graph.Neg, match.Op(graph.Neg, anyX)),
	), justX),
	simplify("identity", match.Op(graph.Select, constant, anyX, anyY), func(m *match.Match) *graph.Value {
		if m.Value("c").Node.Value != 0 {
			return m.Value("x")
		}
		return m.Value("y")
	}),

	simplify("negation", match.Either(match.Op(graph.Mul, anyX, match.Number(-1)), match.Op(graph.Sub, match.Number(minusZero), anyX)), becomes(graph.Neg, "x")),
	simplify("negation", match.Op(graph.Add, anyX, match.Op(graph.Neg, anyY)), becomes(graph.Sub, "x", "y")),
	simplify("negation", match.Op(graph.Sub, anyX, match.Op(graph.Neg, anyY)), becomes(graph.Add, "x", "y")),
	simplify("negation", match.Op(graph.Mul, match.Op(graph.Neg, anyX), constant), func(m *match.Match) *graph.Value {
		return m.B.Scalar(graph.Mul, m.Value("x"), -m.Value("c").Node.Value)
	}),

	simplify("exact_scaling", match.Op(graph.Div, anyX, constant), func(m *match.Match) *graph.Value {
		if c := m.Value("c").Node.Value; isPowerOfTwo(c) && moderate(c) {
			return m.B.Scalar(graph.Mul, m.Value("x"), 1/c)
		}
		return nil
	}),
	{Name: "exact_scaling", Match: match.Op(graph.Mul, match.Op(graph.Mul, anyX, match.OneOf(graph.Fill).As("first")), constant),
		Rewrite: func(m *match.Match) *graph.Value {
			a, b := m.Value("first").Node.Value, m.Value("c").Node.Value
			undoes := (math.Abs(a) < 1) != (math.Abs(b) < 1) // b would hide that x*a overflows or underflows
			if (isPowerOfTwo(a) || isPowerOfTwo(b)) && !undoes && moderate(a) && moderate(b) && moderate(a*b) {
				return m.B.Scalar(graph.Mul, m.Value("x"), a*b)
			}
			return nil
		}},

	{Name: "power", Match: match.Op(graph.Pow, anyX, anyY), Rewrite: power, Shared: true, Explains: true},
	simplify("commute", match.OneOf(graph.Add, graph.Mul, graph.Eq, graph.Ne), commute),
}

func isPowerOfTwo(x float64) bool {
	fraction, _ := math.Frexp(math.Abs(x))
	return fraction == 0.5
}

// moderate reports whether x and 1/x are far from the ends of float32's range.
func moderate(x float64) bool { return math.Abs(x) >= 0x1p-60 && math.Abs(x) <= 0x1p60 }

var exponents = probe.Exactly(1, 2, 3, -1, 0.5, -0.5)

// power replaces the general and slow Pow for the exponents that models use.
func power(m *match.Match) *graph.Value {
	x, b := m.Value("x"), m.B
	switch y, _ := m.Inputs.Uniform(m.Value("y"), exponents); y {
	case 1:
		return x
	case 2:
		return b.Op(graph.Mul, x, x)
	case 3:
		return b.Op(graph.Mul, b.Op(graph.Mul, x, x), x)
	case -1:
		return b.Op(graph.Div, b.Fill(x.Type, 1), x)
	case 0.5:
		return b.Op(graph.Sqrt, radicand(b, x))
	case -0.5:
		return b.Op(graph.Rsqrt, radicand(b, x))
	}
	return nil
}

// radicand turns -0 and -Inf positive, as Pow takes them and a root does not.
func radicand(b *graph.Builder, x *graph.Value) *graph.Value {
	return b.Op(graph.Select, b.Scalar(graph.Eq, x, math.Inf(-1)), b.Fill(x.Type, math.Inf(1)), b.Scalar(graph.Add, x, 0))
}

// commute puts a constant second, and merges y+x with an x+y that the graph already has.
func commute(m *match.Match) *graph.Value {
	n := m.Root.Node
	x, y := n.In[0], n.In[1]
	switch {
	case x == y || y.Node.Op == graph.Fill:
		return nil
	case x.Node.Op == graph.Fill:
		return m.B.Op(n.Op, y, x)
	case m.Uses(x) > 1 && m.Uses(y) > 1:
		if swapped := m.B.Op(n.Op, y, x); m.Uses(swapped) > 0 {
			return swapped
		}
	}
	return nil
}
