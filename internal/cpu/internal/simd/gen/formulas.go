package main

import (
	"maps"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// formula is an elementwise function of up to three operands.
type formula struct {
	arity int
	build func(e *expr, x, y, z value) value
}

func unary(f func(e *expr, x value) value) formula {
	return formula{1, func(e *expr, x, _, _ value) value { return f(e, x) }}
}

func binary(f func(e *expr, x, y value) value) formula {
	return formula{2, func(e *expr, x, y, _ value) value { return f(e, x, y) }}
}

func direct(op opcode, arity int) formula {
	return formula{arity, func(e *expr, x, y, _ value) value { return e.do(op, []value{x, y}[:arity]...) }}
}

// formulas has an entry for each op of package graph, by its name there, except Sin, Cos and Pow.
var formulas = map[string]formula{
	"Add": direct(opAdd, 2), "Sub": direct(opSub, 2), "Mul": direct(opMul, 2), "Div": direct(opDiv, 2),
	"Sqrt": direct(opSqrt, 1), "Floor": direct(opFloor, 1), "Ceil": direct(opCeil, 1),
	"Neg": unary((*expr).neg), "Abs": unary((*expr).abs),
	"Exp": unary((*expr).exp), "Expm1": unary((*expr).expm1), "Log1p": unary((*expr).log1p),
	"Tanh": unary((*expr).tanh), "Erf": unary((*expr).erf),
	"Log":  unary(func(e *expr, x value) value { return e.log(x, math.Ln2, 1) }),
	"Log2": unary(func(e *expr, x value) value { return e.log(x, 1, math.Log2E) }),

	"Rsqrt":   unary(func(e *expr, x value) value { return e.inverse(e.do(opSqrt, x)) }),
	"Sigmoid": unary(func(e *expr, x value) value { return e.inverse(e.with(opAdd, e.exp(e.neg(x)), 1)) }),
	"Softplus": unary(func(e *expr, x value) value {
		return e.do(opAdd, e.log1p(e.exp(e.do(opOr, x, e.signBit()))), e.atLeast(x, 0))
	}),
	"Sign": unary(func(e *expr, x value) value {
		return e.do(opLess, e.number(0), e.abs(x), e.withSignOf(e.number(1), x), x)
	}),

	"Max": binary(func(e *expr, x, y value) value { return e.extreme(opMax, x, y) }),
	"Min": binary(func(e *expr, x, y value) value { return e.extreme(opMin, x, y) }),
	"Lt":  binary(func(e *expr, x, y value) value { return e.truth(opLess, x, y) }),
	"Le":  binary(func(e *expr, x, y value) value { return e.truth(opLessEqual, x, y) }),
	"Gt":  binary(func(e *expr, x, y value) value { return e.truth(opLess, y, x) }),
	"Ge":  binary(func(e *expr, x, y value) value { return e.truth(opLessEqual, y, x) }),
	"Eq":  binary(func(e *expr, x, y value) value { return e.truth(opEqual, x, y) }),
	"Ne":  binary(func(e *expr, x, y value) value { return e.do(opEqual, x, y, e.number(0), e.number(1)) }),

	"RoundE4M3": roundFP8(3, 0x1p-6, mem.MaxE4M3), "RoundE5M2": roundFP8(2, 0x1p-14, mem.MaxE5M2),
	"CeilE8M0": unary((*expr).ceilE8M0),
	"FiniteAbs": unary(func(e *expr, x value) value {
		size := e.abs(x)
		return e.do(opLess, size, e.number(math.Inf(1)), size, e.number(0))
	}),

	"Select": {3, func(e *expr, x, y, z value) value { return e.do(opEqual, x, e.number(0), z, y) }},
}

func sortedOps() []string { return slices.Sorted(maps.Keys(formulas)) }

// keep compares 16-bit draws with a threshold.
func keep(e *expr, draws, threshold, _ value) value {
	e.draws = true
	return e.truth(opLessEqual, threshold, e.toFloat(draws, 0))
}

// reduction is an associative op.
type reduction struct {
	name     string
	identity float64
	combine  func(e *expr, x, total value) value
}

var reductions = []reduction{
	{"Sum", 0, func(e *expr, x, total value) value { return e.do(opAdd, x, total) }},
	{"Max", math.Inf(-1), func(e *expr, x, total value) value { return e.extreme(opMax, x, total) }},
}

func (e *expr) signBit() value                    { return e.pattern(1 << (8*e.size - 1)) }
func (e *expr) neg(x value) value                 { return e.do(opXor, x, e.signBit()) }
func (e *expr) abs(x value) value                 { return e.do(opAnd, x, e.pattern(1<<(8*e.size-1)-1)) }
func (e *expr) inverse(x value) value             { return e.do(opDiv, e.number(1), x) }
func (e *expr) truth(op opcode, x, y value) value { return e.do(op, x, y, e.number(1), e.number(0)) }

// withSignOf gives a value that is not negative the sign of x.
func (e *expr) withSignOf(v, x value) value { return e.do(opOr, v, e.do(opAnd, x, e.signBit())) }

// atLeast and atMost keep a NaN.
func (e *expr) atLeast(x value, bound float64) value { return e.do(opMax, e.number(bound), x) }
func (e *expr) atMost(x value, bound float64) value  { return e.do(opMin, e.number(bound), x) }

// extreme is opMax or opMin, and NaN if either operand is. Of two zeros an x86
// gives y, so x has a say in the sign: a maximum is negative only if x is, and a minimum whenever x is.
func (e *expr) extreme(op opcode, x, y value) value {
	r := e.do(opEqual, x, x, e.do(op, x, y), x)
	if op == opMin {
		return e.withSignOf(r, x)
	}
	return e.do(opAnd, r, e.do(opOr, x, e.pattern(1<<(8*e.size-1)-1)))
}

// toFloat converts small integers, less a constant.
func (e *expr) toFloat(n value, less float64) value {
	unit := math.Ldexp(1, e.fraction) // from here to twice it, a float's fraction counts in ones
	return e.with(opSub, e.with(opOr, n, unit), unit+less)
}

// polynomial evaluates c[0] + c[1]·x + …, given x and its square. The odd and
// the even terms form two chains, since latency limits these kernels.
func (e *expr) polynomial(x, square value, c []float64) value {
	last := len(c) - 1
	var sums [2]value
	for i, coefficient := range slices.Backward(c) {
		if term := e.number(coefficient); i >= last-1 {
			sums[i%2] = term
		} else {
			sums[i%2] = e.fma(sums[i%2], square, term)
		}
	}
	return e.fma(sums[1], x, sums[0])
}

// rounder, added to a number, rounds it to an integer n and leaves n plus the
// exponent's bias in the low bits, from where opToExponent makes 2ⁿ.
func (e *expr) rounder() float64 { return math.Ldexp(1.5, e.fraction) + float64(e.bias) }

// reduceExp splits eˣ as 2ⁿ·(1+p). It returns n plus the rounder,
// and p, from the Taylor series on |x - n·ln 2| ≤ ln 2 / 2.
func (e *expr) reduceExp(x value) (rounded, p value) {
	const head = 0.693359375 // so few bits of ln 2 that its product with n is exact
	rounded = e.fma(x, e.number(math.Log2E), e.number(e.rounder()))
	n := e.with(opSub, rounded, e.rounder())
	r := e.fma(n, e.number(head-math.Ln2), e.fma(n, e.number(-head), x))
	terms := []float64{1.0 / 2}
	for k := 3; k <= e.expTerms; k++ {
		terms = append(terms, terms[k-3]/float64(k))
	}
	square := e.do(opMul, r, r)
	return rounded, e.fma(square, e.polynomial(r, square, terms), r)
}

// exp scales in two steps, which reach the subnormals and infinity. Below them
// the second factor is 0, because an underflow is slow on some processors and
// masked attention scores are full of -Inf.
func (e *expr) exp(x value) value {
	lowest := -float64(e.bias+e.fraction) * math.Ln2
	rounded, p := e.reduceExp(e.atLeast(e.atMost(x, float64(e.bias+2)*math.Ln2), lowest))
	half := e.fma(rounded, e.number(0.5), e.number(e.rounder()/2))
	first := e.do(opToExponent, half)
	second := e.do(opToExponent, e.with(opAdd, e.do(opSub, rounded, half), e.rounder()))
	second = e.do(opLess, x, e.number(lowest), e.number(0), second)
	return e.do(opMul, e.fma(p, first, first), second)
}

// saturated is where e⁻ˣ vanishes next to 1.
func (e *expr) saturated() float64 { return float64(e.fraction+4) * math.Ln2 }

// expm1Near is eˣ - 1 for |x| up to saturated.
func (e *expr) expm1Near(x value) value {
	rounded, p := e.reduceExp(x)
	scale := e.do(opToExponent, rounded)
	return e.fma(p, scale, e.with(opSub, scale, 1))
}

func (e *expr) expm1(x value) value {
	near := e.expm1Near(e.atLeast(e.atMost(x, e.saturated()), -e.saturated()))
	far := e.exp(x)
	return e.withSignOf(e.do(opLess, e.number(e.saturated()), x, far, near), x) // for -0
}

// tanh is t/(t+2) for t = e²ˣ - 1, which keeps its relative accuracy near 0.
func (e *expr) tanh(x value) value {
	a := e.abs(x)
	t := e.expm1Near(e.atMost(e.do(opAdd, a, a), e.saturated()))
	return e.withSignOf(e.do(opDiv, t, e.with(opAdd, t, 2)), x)
}

// erf is 1 - exp(x·P(x)), where P interpolates the smooth function ln(erfc x)/x.
func (e *expr) erf(x value) value {
	terms := interpolate(e.erfTerms, func(t float64) float64 {
		x := (t + 1) * e.erfLimit / 2
		if x < 1 {
			return math.Log1p(-math.Erf(x)) / x
		}
		return math.Log(math.Erfc(x)) / x
	})
	a := e.atMost(e.abs(x), e.erfLimit)
	t := e.fma(a, e.number(2/e.erfLimit), e.number(-1))
	p := e.polynomial(t, e.do(opMul, t, t), terms)
	return e.withSignOf(e.abs(e.expm1Near(e.do(opMul, a, p))), x)
}

// log writes x as 2ⁿ·m with m near 1, and returns n·perOctave + scale·ln m.
// The series is that of ln m = 2·atanh((m-1)/(m+1)).
func (e *expr) log(x value, perOctave, scale float64) value {
	leastNormal, lift := math.Ldexp(1, 1-e.bias), e.fraction+1
	lifted := e.do(opLess, x, e.number(leastNormal), e.with(opMul, x, math.Ldexp(1, lift)), x)
	n := e.toFloat(e.do(opFromExponent, lifted), float64(e.bias))
	n = e.do(opLess, x, e.number(leastNormal), e.with(opSub, n, float64(lift)), n)
	m := e.with(opOr, e.do(opAnd, lifted, e.pattern(1<<e.fraction-1)), 1)
	n = e.do(opLess, m, e.number(math.Sqrt2), n, e.with(opAdd, n, 1))
	m = e.do(opLess, m, e.number(math.Sqrt2), m, e.with(opMul, m, 0.5))
	s := e.do(opDiv, e.with(opSub, m, 1), e.with(opAdd, m, 1))
	terms := make([]float64, e.logTerms)
	for k := range terms {
		terms[k] = 2 * scale / float64(2*k+1)
	}
	square := e.do(opMul, s, s)
	y := e.fma(n, e.number(perOctave), e.do(opMul, s, e.polynomial(square, e.do(opMul, square, square), terms)))
	y = e.do(opLess, x, e.number(math.Inf(1)), y, x)
	y = e.do(opLess, x, e.number(0), e.number(math.NaN()), y)
	return e.do(opEqual, x, e.number(0), e.number(math.Inf(-1)), y)
}

// log1p corrects ln u for the rounding of u = 1+x by the factor x/(u-1).
func (e *expr) log1p(x value) value {
	u := e.with(opAdd, x, 1)
	y := e.log(u, math.Ln2, 1)
	less := e.with(opSub, u, 1)
	y = e.do(opEqual, less, x, y, e.do(opMul, y, e.do(opDiv, x, less)))
	return e.do(opEqual, less, e.number(0), x, y)
}
