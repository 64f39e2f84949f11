package graph

import (
	"cmp"
	"fmt"
	"math"
)

// Elementwise composites, and the fused ops built on them. A bias has the shape
// of the result, usually by a Broadcast, and is a Fill of 0 where there is none.
const (
	Dropout  Op = "dropout"  // applies Attrs.Drop
	Activate Op = "activate" // applies Attrs.Act
	// ResidualDropoutBias takes x, bias and residual, and gives residual + dropout(x + bias).
	ResidualDropoutBias Op = "residual_dropout_bias"
	// DualGemmGLU takes x, w0, w1, bias0 and bias1, and gives act(x·w0 + bias0) * (x·w1 + bias1).
	DualGemmGLU Op = "dual_gemm_glu"
)

// Recurrence is no op, but the Origin of a matmul that is one step of a recurrence. Its second operand is the weights.
const Recurrence Op = "recurrence"

const dropAttrs = "p ordinal training downgrade"

func (b *Builder) addBias(x, bias *Value) *Value {
	if bias.isZero() {
		return x
	}
	return b.Op(Add, x, bias)
}

func (b *Builder) dropout(x *Value, d Drop) *Value {
	switch scale := d.Scale(); scale {
	case 0:
		return b.Fill(x.Type, 0)
	case 1:
	default:
		x = b.Scalar(Mul, x, scale)
	}
	if !d.Random() {
		return x
	}
	return b.where(b.With(Keep, Attrs{Type: x.Type, Drop: Drop{P: d.P, Ordinal: d.Ordinal}}), x)
}

// activation returns an activation's value and slope at z. The two share their costly part.
func (b *Builder) activation(z *Value, a Act) (value, slope *Value) {
	switch a.Kind {
	case ReLU:
		return b.Scalar(Max, z, 0), b.oneMinus(b.Scalar(Lt, z, 0))
	case ReLUFlat:
		return b.Scalar(Max, z, 0), b.oneMinus(b.Scalar(Le, z, 0))
	case ReLUProduct:
		slope = b.Scalar(Ge, z, 0)
		return b.Op(Mul, z, slope), slope
	case ReLUFlatProduct:
		slope = b.Scalar(Gt, z, 0)
		return b.Op(Mul, z, slope), slope
	case SiLU:
		s := b.Op(Sigmoid, z)
		value = b.Op(Mul, z, s)
		return value, b.Op(Add, s, b.Op(Mul, value, b.oneMinus(s)))
	default:
	}
	// Both GELUs are Outer·z·(1 + curve), whose slope is Outer·(1 + curve) + Outer·z·curve'.
	var curve, rise *Value
	if zz := b.square(z); a.Kind == GELUTanh {
		polynomial := func(cubic float64) *Value { return b.Scalar(Add, b.Scalar(Mul, zz, a.Inner*cubic), a.Inner) }
		curve = b.Op(Tanh, b.Op(Mul, z, polynomial(a.Cubic)))
		rise = b.Op(Mul, b.oneMinus(b.square(curve)), polynomial(3*a.Cubic))
	} else {
		curve = b.Op(Erf, b.Scalar(Mul, z, a.Inner))
		rise = b.Scalar(Mul, b.Op(Exp, b.Scalar(Mul, zz, -a.Inner*a.Inner)), 2*a.Inner/math.SqrtPi)
	}
	gate := b.Scalar(Add, b.Scalar(Mul, curve, a.Outer), a.Outer)
	return b.Op(Mul, z, gate), b.Op(Add, gate, b.Op(Mul, b.Scalar(Mul, z, a.Outer), rise))
}

func inferDropout(in []Type, a *Attrs) ([]Type, error) {
	out, err := sameFloat(in, a)
	return out, cmp.Or(err, a.Drop.check())
}

func init() {
	defs[Dropout] = &def{
		class: Composite, arity: 1, attrs: dropAttrs, infer: inferDropout,
		decompose: func(b *Builder, n *Node) []*Value { return []*Value{b.dropout(n.In[0], n.Drop)} },
		grad:      unary(func(b *Builder, n *Node, dy *Value) *Value { return b.With(Dropout, *n.Attrs, dy) }),
	}
	defs[Activate] = &def{
		class: Composite, traits: Nonlinear, arity: 1, attrs: "act",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			out, err := sameFloat(in, a)
			return out, cmp.Or(err, a.Act.check())
		},
		decompose: func(b *Builder, n *Node) []*Value {
			value, _ := b.activation(n.In[0], n.Act)
			return []*Value{value}
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			_, slope := b.activation(n.In[0], n.Act)
			return b.Op(Mul, dy, slope)
		}),
	}
	defs[ResidualDropoutBias] = &def{
		class: Composite, traits: Fused, arity: 3, attrs: dropAttrs, infer: inferDropout,
		decompose: func(b *Builder, n *Node) []*Value {
			return []*Value{b.Op(Add, n.In[2], b.With(Dropout, *n.Attrs, b.addBias(n.In[0], n.In[1])))}
		},
	}
	defs[DualGemmGLU] = &def{
		class: Composite, traits: Fused | Multiplies | Nonlinear, arity: 5, attrs: "act",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			out, err := matMulType(in[0], in[1])
			if err == nil && (!in[2].Equal(in[1]) || !in[3].Equal(out) || !in[4].Equal(out)) {
				err = fmt.Errorf("want two weights of type %v and two biases of type %v, got %v", in[1], out, in[1:])
			}
			if a.Act == Logistic.Standard() {
				return []Type{out}, err
			}
			return []Type{out}, cmp.Or(err, a.Act.check())
		},
		decompose: func(b *Builder, n *Node) []*Value {
			gate := b.addBias(b.Op(MatMul, n.In[0], n.In[1]), n.In[3])
			up := b.addBias(b.Op(MatMul, n.In[0], n.In[2]), n.In[4])
			if n.Act.Kind == Logistic {
				return []*Value{b.Op(Mul, b.Op(Sigmoid, gate), up)}
			}
			return []*Value{b.Op(Mul, b.With(Activate, *n.Attrs, gate), up)}
		},
	}
}
