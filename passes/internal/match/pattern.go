package match

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Pattern describes the values that a rule applies to.
type Pattern struct {
	roots []graph.Op // the ops that can produce a matching value; nil for any
	// try calls next for each way in which v matches, until next returns true.
	// When it returns false it has left m as it found it.
	try func(m *Match, v *graph.Value, next func() bool) bool
	// fits is false only where try would fail. It binds nothing and allocates nothing, so it rejects most nodes far sooner.
	fits func(v *graph.Value) bool
}

// commutes reports whether op's operands can be swapped with no effect on its
// value or its gradient. Max and Min cannot: the first operand wins a tie.
func commutes(op graph.Op) bool {
	return op == graph.Add || op == graph.Mul || op == graph.Eq || op == graph.Ne
}

// Any matches every value, and names it. A name given twice must meet the same value twice.
func Any(name string) Pattern {
	return Pattern{fits: func(*graph.Value) bool { return true }, try: func(m *Match, v *graph.Value, next func() bool) bool {
		if bound := m.Value(name); bound != nil {
			return bound == v && next()
		}
		m.bindings = append(m.bindings, binding{name, v})
		if next() {
			return true
		}
		m.bindings = m.bindings[:len(m.bindings)-1]
		return false
	}}
}

// Number matches a tensor whose elements are all the constant x. It tells 0 from -0.
func Number(x float64) Pattern {
	return leaf([]graph.Op{graph.Fill}, func(v *graph.Value) bool {
		y, ok := v.Uniform()
		return ok && math.Float64bits(x) == math.Float64bits(y)
	})
}

func leaf(roots []graph.Op, fits func(*graph.Value) bool) Pattern {
	return Pattern{roots, func(_ *Match, v *graph.Value, next func() bool) bool { return fits(v) && next() }, fits}
}

// OneOf matches the result of any of the ops, whatever its operands, without making it part of the match.
func OneOf(ops ...graph.Op) Pattern {
	return leaf(ops, func(v *graph.Value) bool { return slices.Contains(ops, v.Node.Op) })
}

// Op matches the result of op on matching operands, in either order if it commutes.
func Op(op graph.Op, operands ...Pattern) Pattern {
	return Pattern{[]graph.Op{op}, func(m *Match, v *graph.Value, next func() bool) bool {
		n := v.Node
		if n.Op != op || len(n.In) != len(operands) {
			return false
		}
		before := len(m.inside)
		m.Absorb(n)
		if tryEach(m, operands, n.In, next) ||
			commutes(op) && n.In[0] != n.In[1] && tryEach(m, operands, []*graph.Value{n.In[1], n.In[0]}, next) {
			return true
		}
		m.inside = m.inside[:before]
		return false
	}, func(v *graph.Value) bool {
		n := v.Node
		return n.Op == op && (slices.EqualFunc(operands, n.In, func(p Pattern, x *graph.Value) bool { return p.fits(x) }) ||
			commutes(op) && len(operands) == 2 && operands[0].fits(n.In[1]) && operands[1].fits(n.In[0]))
	}}
}

func tryEach(m *Match, patterns []Pattern, values []*graph.Value, next func() bool) bool {
	if len(patterns) == 0 {
		return next()
	}
	if len(patterns) == 1 {
		return patterns[0].try(m, values[0], next)
	}
	return patterns[0].try(m, values[0], func() bool { return tryEach(m, patterns[1:], values[1:], next) })
}

// Either tries each pattern in turn, also when the rule declines an earlier one.
func Either(patterns ...Pattern) Pattern {
	var roots []graph.Op
	for _, p := range patterns {
		if p.roots == nil {
			roots = nil
			break
		}
		roots = append(roots, p.roots...)
	}
	return Pattern{slices.Compact(slices.Sorted(slices.Values(roots))), func(m *Match, v *graph.Value, next func() bool) bool {
		return slices.ContainsFunc(patterns, func(p Pattern) bool { return p.try(m, v, next) })
	}, func(v *graph.Value) bool {
		return slices.ContainsFunc(patterns, func(p Pattern) bool { return p.fits(v) })
	}}
}

// Reshaped matches what p matches, in any shape. The graph is canonical, so there is at most one reshape.
func Reshaped(p Pattern) Pattern { return Either(p, Op(graph.Reshape, p)) }

// As names the value that p matches.
func (p Pattern) As(name string) Pattern {
	bind := Any(name)
	return Pattern{p.roots, func(m *Match, v *graph.Value, next func() bool) bool {
		return p.try(m, v, func() bool { return bind.try(m, v, next) })
	}, p.fits}
}
