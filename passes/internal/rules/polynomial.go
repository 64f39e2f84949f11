package rules

import (
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
)

// monomial holds the powers of an activation's operand z and of its curve.
type monomial struct{ z, curve int }

// polynomial maps monomials to coefficients. Terms that cancel keep their
// entry, so that an expression that relies on cancellation matches nothing.
type polynomial map[monomial]float64

// has reports whether p has exactly the given terms.
func (p polynomial) has(terms ...monomial) bool {
	return len(p) == len(terms) && !slices.ContainsFunc(terms, func(t monomial) bool { return p[t] == 0 })
}

func (p polynomial) plus(q polynomial, sign float64) polynomial {
	sum := maps.Clone(p)
	for t, c := range q {
		sum[t] += sign * c
	}
	return sum
}

func (p polynomial) times(q polynomial) polynomial {
	product := polynomial{}
	for s, a := range p {
		for t, b := range q {
			product[monomial{s.z + t.z, s.curve + t.curve}] += a * b
		}
	}
	return product
}

func isArithmetic(op graph.Op) bool {
	return op == graph.Add || op == graph.Sub || op == graph.Mul || op == graph.Div || op == graph.Neg
}

// maxArithmetic bounds the values that are looked at around a curve.
const maxArithmetic = 32

// nearby lists v and the values that it is computed from by arithmetic alone, nearest first.
func nearby(v *graph.Value) []*graph.Value {
	found := []*graph.Value{v}
	for i := 0; i < len(found) && len(found) < maxArithmetic; i++ {
		if n := found[i].Node; isArithmetic(n.Op) {
			for _, operand := range n.In {
				if !slices.Contains(found, operand) {
					found = append(found, operand)
				}
			}
		}
	}
	return found
}

// expander multiplies out expressions of z and curve, so that every way of
// bracketing and ordering one gives the same polynomial.
type expander struct {
	z, curve *graph.Value
	constant func(v *graph.Value) (float64, bool)
	steps    int
	nodes    []*graph.Node // those that it multiplied out
}

// varies reports whether v is computed from z or the curve by arithmetic.
func (e *expander) varies(v *graph.Value) bool {
	return slices.ContainsFunc(nearby(v), func(u *graph.Value) bool { return u == e.z || u == e.curve })
}

// expand returns v as a polynomial, or nil.
func (e *expander) expand(v *graph.Value) polynomial {
	n := v.Node
	switch e.steps++; {
	case v == e.z:
		return polynomial{{z: 1}: 1}
	case v == e.curve:
		return polynomial{{curve: 1}: 1}
	case n.Op == graph.Fill:
		return polynomial{{}: n.Value}
	case e.steps > 2*maxArithmetic:
		return nil
	case !e.varies(v):
		if !probe.MayBeUniform(v) {
			return nil
		}
		if c, ok := e.constant(v); ok {
			return polynomial{{}: c}
		}
		return nil
	}
	e.nodes = append(e.nodes, n)
	// Both sides are expanded even if one fails, so that all unbound inputs are reported at once.
	p, q := e.expand(n.In[0]), polynomial{{}: -1}
	if n.Op != graph.Neg {
		q = e.expand(n.In[1])
	}
	if c, uniform := n.In[0].Uniform(); uniform && c == 0 && n.Op == graph.Sub {
		p = polynomial{} // 0 - x spells a negation, and cancels nothing
	}
	switch {
	case p == nil || q == nil:
		return nil
	case n.Op == graph.Add:
		return p.plus(q, 1)
	case n.Op == graph.Sub:
		return p.plus(q, -1)
	case n.Op != graph.Div:
		return p.times(q)
	case q.has(monomial{}):
		return p.times(polynomial{{}: 1 / q[monomial{}]})
	}
	return nil
}
