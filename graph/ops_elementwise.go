package graph

import "math"

// Elementwise ops take operands of one floating-point type and shape. Those that have an
// Op.Integer take I64 and I32 too. Comparisons give 1 or 0 in the operands' type.
const (
	Neg      Op = "neg"
	Abs      Op = "abs"
	Sign     Op = "sign" // -1, 0 or 1
	Ceil     Op = "ceil"
	Floor    Op = "floor"
	Sin      Op = "sin"
	Cos      Op = "cos"
	Exp      Op = "exp"
	Expm1    Op = "expm1"
	Log      Op = "log"
	Log2     Op = "log2"
	Log1p    Op = "log1p"
	Sqrt     Op = "sqrt"
	Rsqrt    Op = "rsqrt"
	Tanh     Op = "tanh"
	Sigmoid  Op = "sigmoid"
	Softplus Op = "softplus"
	Erf      Op = "erf"

	Add Op = "add"
	Sub Op = "sub"
	Mul Op = "mul"
	Div Op = "div"
	Pow Op = "pow"
	Max Op = "max" // NaN if either operand is
	Min Op = "min" // NaN if either operand is
	Lt  Op = "lt"
	Le  Op = "le"
	Gt  Op = "gt"
	Ge  Op = "ge"
	Eq  Op = "eq"
	Ne  Op = "ne"

	Select Op = "select" // the second operand where the first is not 0, else the third
)

// Convert changes the element type to that of Attrs.Type. A float becomes an integer
// by Truncate, an integer wraps into a narrower one, and a Bool is true for any value but 0.
const Convert Op = "convert"

// Apply is the meaning of an elementwise op. Operands past its arity are ignored.
func Apply(op Op, x, y, z float64) float64 { return defs[op].scalar(x, y, z) }

// Scalar returns Apply for one op, to call many times.
func (op Op) Scalar() func(x, y, z float64) float64 { return defs[op].scalar }

// Scalar applies a binary elementwise op to x and a constant.
func (b *Builder) Scalar(op Op, x *Value, y float64) *Value { return b.Op(op, x, b.Fill(x.Type, y)) }

// Convert changes x's element type.
func (b *Builder) Convert(x *Value, to DType) *Value {
	if x.DType == to {
		return x
	}
	return b.With(Convert, Attrs{Type: Type{to, x.Shape}}, x)
}

func (b *Builder) oneMinus(x *Value) *Value { return b.Op(Sub, b.Fill(x.Type, 1), x) }
func (b *Builder) square(x *Value) *Value   { return b.Op(Mul, x, x) }

// where is x where cond is not 0, and 0 elsewhere even if x is not finite.
func (b *Builder) where(cond, x *Value) *Value { return b.Op(Select, cond, x, b.Fill(x.Type, 0)) }

// defineUnary takes the derivative as a function of the operand x and the result y.
func defineUnary(op Op, f func(float64) float64, slope func(b *Builder, x, y *Value) *Value) {
	d := &def{class: Elementwise, arity: 1, infer: elementwiseRule(op), scalar: func(x, _, _ float64) float64 { return f(x) }}
	if slope != nil {
		d.grad = unary(func(b *Builder, n *Node, dy *Value) *Value { return b.Op(Mul, dy, slope(b, n.In[0], n.Out[0])) })
	}
	defs[op] = d
}

// defineBinary takes the gradients as a function of the operands x and y, the result z and its gradient.
func defineBinary(op Op, f func(x, y float64) float64, grad func(b *Builder, x, y, z, dz *Value) (dx, dy *Value)) {
	d := &def{class: Elementwise, arity: 2, infer: elementwiseRule(op), scalar: func(x, y, _ float64) float64 { return f(x, y) }}
	if grad != nil {
		d.grad = func(b *Builder, n *Node, dz []*Value, _ []bool) []*Value {
			dx, dy := grad(b, n.In[0], n.In[1], n.Out[0], dz[0])
			return []*Value{dx, dy}
		}
	}
	defs[op] = d
}

func sign(x float64) float64 {
	if x == 0 || math.IsNaN(x) {
		return x
	}
	return math.Copysign(1, x)
}

func init() {
	over := func(b *Builder, c float64, x *Value) *Value { return b.Op(Div, b.Fill(x.Type, c), x) }
	defineUnary(Neg, func(x float64) float64 { return -x }, nil)
	defs[Neg].grad = unary(func(b *Builder, _ *Node, dy *Value) *Value { return b.Op(Neg, dy) })
	defineUnary(Abs, math.Abs, func(b *Builder, x, _ *Value) *Value { return b.Op(Sign, x) })
	defineUnary(Sign, sign, nil)
	defineUnary(Ceil, math.Ceil, nil)
	defineUnary(Floor, math.Floor, nil)
	defineUnary(Sin, math.Sin, func(b *Builder, x, _ *Value) *Value { return b.Op(Cos, x) })
	defineUnary(Cos, math.Cos, func(b *Builder, x, _ *Value) *Value { return b.Op(Neg, b.Op(Sin, x)) })
	defineUnary(Exp, math.Exp, func(_ *Builder, _, y *Value) *Value { return y })
	defineUnary(Expm1, math.Expm1, func(b *Builder, x, _ *Value) *Value { return b.Op(Exp, x) })
	defineUnary(Log, math.Log, func(b *Builder, x, _ *Value) *Value { return over(b, 1, x) })
	defineUnary(Log2, math.Log2, func(b *Builder, x, _ *Value) *Value { return over(b, math.Log2E, x) })
	defineUnary(Log1p, math.Log1p, func(b *Builder, x, _ *Value) *Value { return over(b, 1, b.Scalar(Add, x, 1)) })
	defineUnary(Sqrt, math.Sqrt, func(b *Builder, _, y *Value) *Value { return over(b, 0.5, y) })
	defineUnary(Rsqrt, func(x float64) float64 { return 1 / math.Sqrt(x) },
		func(b *Builder, _, y *Value) *Value { return b.Op(Mul, b.square(y), b.Scalar(Mul, y, -0.5)) })
	defineUnary(Tanh, math.Tanh, func(b *Builder, _, y *Value) *Value { return b.oneMinus(b.square(y)) })
	defineUnary(Sigmoid, func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
		func(b *Builder, _, y *Value) *Value { return b.Op(Mul, y, b.oneMinus(y)) })
	defineUnary(Softplus, func(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) },
		func(b *Builder, x, _ *Value) *Value { return b.Op(Sigmoid, x) })
	defineUnary(Erf, math.Erf, func(b *Builder, x, _ *Value) *Value {
		return b.Scalar(Mul, b.Op(Exp, b.Op(Neg, b.square(x))), 2/math.SqrtPi)
	})
}

func init() {
	defineBinary(Add, func(x, y float64) float64 { return x + y },
		func(_ *Builder, _, _, _, dz *Value) (_, _ *Value) { return dz, dz })
	defineBinary(Sub, func(x, y float64) float64 { return x - y },
		func(b *Builder, _, _, _, dz *Value) (_, _ *Value) { return dz, b.Op(Neg, dz) })
	defineBinary(Mul, func(x, y float64) float64 { return x * y },
		func(b *Builder, x, y, _, dz *Value) (_, _ *Value) { return b.Op(Mul, dz, y), b.Op(Mul, dz, x) })
	defineBinary(Div, func(x, y float64) float64 { return x / y },
		func(b *Builder, _, y, z, dz *Value) (_, _ *Value) {
			dx := b.Op(Div, dz, y)
			return dx, b.Op(Neg, b.Op(Mul, dx, z))
		})
	defineBinary(Pow, math.Pow, func(b *Builder, x, y, z, dz *Value) (_, _ *Value) {
		// x⁰ and 0ʸ are flat, though the general formulas give 0·∞ there.
		base := b.where(b.Scalar(Ne, y, 0), b.Op(Mul, y, b.Op(Pow, x, b.Scalar(Sub, y, 1))))
		exponent := b.where(b.Scalar(Ne, z, 0), b.Op(Mul, z, b.Op(Log, x)))
		return b.Op(Mul, dz, base), b.Op(Mul, dz, exponent)
	})
	firstOnTies := func(b *Builder, x, _, z, dz *Value) (_, _ *Value) {
		return b.where(b.Op(Eq, x, z), dz), b.where(b.Op(Ne, x, z), dz)
	}
	defineBinary(Max, func(x, y float64) float64 { return max(x, y) }, firstOnTies)
	defineBinary(Min, func(x, y float64) float64 { return min(x, y) }, firstOnTies)
	defineBinary(Lt, func(x, y float64) float64 { return truth(x < y) }, nil)
	defineBinary(Le, func(x, y float64) float64 { return truth(x <= y) }, nil)
	defineBinary(Gt, func(x, y float64) float64 { return truth(x > y) }, nil)
	defineBinary(Ge, func(x, y float64) float64 { return truth(x >= y) }, nil)
	defineBinary(Eq, func(x, y float64) float64 { return truth(x == y) }, nil)
	defineBinary(Ne, func(x, y float64) float64 { return truth(x != y) }, nil)
	Compares.give(Lt, Le, Gt, Ge, Eq, Ne, Sign)
	Nonlinear.give(Tanh, Sigmoid, Erf, Softplus, Exp, Expm1, Max, Min)
}

func init() {
	defs[Select] = &def{
		class: Elementwise, traits: Nonlinear, arity: 3, infer: sameNumbers,
		scalar: func(cond, x, y float64) float64 {
			if cond != 0 {
				return x
			}
			return y
		},
		grad: func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value {
			return []*Value{nil, b.where(n.In[0], dy[0]), b.Op(Select, n.In[0], b.Fill(dy[0].Type, 0), dy[0])}
		},
	}
	defs[Convert] = &def{
		class: Other, arity: 1, attrs: "type", shard: byPosition,
		infer: func(in []Type, a *Attrs) ([]Type, error) { return []Type{{a.Type.DType, in[0].Shape}}, nil },
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			return [][]float64{wordsOf(tensorOf(interpreted(n.In[0].Type), in[0]).Convert(n.Out[0].DType))}, nil
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value { return b.Convert(dy, n.In[0].DType) }),
	}
}
