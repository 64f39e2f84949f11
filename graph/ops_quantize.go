package graph

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Elementwise ops that round to float32 and then to an 8-bit type, but keep
// their operand's own type. Lowering may store the result in those 8 bits.
// Their gradient is the identity.
const (
	RoundE4M3 Op = "round_e4m3"
	RoundE5M2 Op = "round_e5m2"
	CeilE8M0  Op = "ceil_e8m0"
)

// FiniteAbs is the magnitude of each element, and 0 for NaN and infinities. Scales
// are made from it, so that no such element costs the others their accuracy. It has no gradient.
const FiniteAbs Op = "finite_abs"

// Quantization. Attrs.Format is E4M3 or E5M2. Codes are values that the format
// holds, and stand for their product with a descale.
//
// A scale or descale has the shape [1], or one that broadcasts to the codes'. If Attrs.Axes names an
// axis, there is one for each block of 32 elements along it instead, and a descale is rounded to E8M0.
//
// Gradients pass through Quantize and Dequantize unchanged, so that of a code is
// that of the value it stands for. Scales and maxima have none.
const (
	// Quantize takes x and a scale, and gives the codes of x·scale. They saturate,
	// except that with Strict an infinite x gives NaN.
	Quantize   Op = "quantize"
	Dequantize Op = "dequantize" // takes codes, which it rounds to the format, and a descale
	// AbsMax gives the largest magnitude in a tensor, NaN if any is, with the shape [1].
	// With Axes it reduces only those, as ReduceMax does.
	AbsMax Op = "abs_max"
	// ScaleFor takes maxima and fallbacks of one shape. It gives the format's largest
	// value over the maximum and over 2^Count, at most 2^126; or the fallback where the
	// maximum is 0, infinite or NaN. RoundDown makes the quotient a power of two.
	ScaleFor Op = "scale_for"
	// BlockScale gives the MXFP8 descales of the blocks along the axis in Axes: the least
	// power of two with which nothing saturates. With RoundDown it follows OCP MX 1.0,
	// and puts the block's maximum in the format's highest binade.
	BlockScale Op = "block_scale"
)

const (
	blockLen  = 32
	maxMargin = 64
	// maxScale keeps a scale and its inverse normal numbers in float32.
	maxScale = 0x1p126
)

// Rounds is the inverse of DType.Rounding. It returns 0 for other ops.
func (op Op) Rounds() DType { return op.def().rounds }

// RoundedTo returns the 8-bit type that all of v's elements are known to fit, or 0.
func (v *Value) RoundedTo() DType {
	switch n := v.Node; {
	case n.Op.Class() == View, n.Op == Gather:
		return n.In[0].RoundedTo()
	case n.Op == Quantize:
		return n.Format
	case n.Op == BlockScale:
		return E8M0
	case n.Op == Overwrite:
		if rows := n.In[1].RoundedTo(); rows != 0 && rows == n.In[0].RoundedTo() {
			return rows
		}
	}
	return v.Node.Op.Rounds()
}

// CanonicalDequantize reports whether n is a Dequantize of codes that need no rounding, with a descale
// for each. Any other decomposes into that form, which is elementwise, and which lowering keeps.
func (n *Node) CanonicalDequantize() bool {
	return n.Op == Dequantize && len(n.Axes) == 0 && n.In[1].Equal(n.In[0].Type) && n.In[0].RoundedTo() == n.Format
}

func checkFormat(a *Attrs) error {
	if !a.Format.IsFP8() {
		return fmt.Errorf("want the format e4m3 or e5m2, got %v", a.Format)
	}
	return nil
}

// scaleType is the type of the scales of x.
func scaleType(x Type, axes []int) (Type, error) {
	if !x.DType.IsFloat() {
		return Type{}, fmt.Errorf("want a floating-point tensor, got %v", x)
	}
	if len(axes) == 0 {
		return Type{x.DType, Shape{1}}, nil
	}
	if err := checkAxes(x, axes, 1); err != nil {
		return Type{}, err
	}
	size := x.Dim(axes[0])
	if size%blockLen != 0 {
		return Type{}, fmt.Errorf("MXFP8 blocks run along axis %d of %v, whose size %d is not a multiple of %d", axes[0], x, size, blockLen)
	}
	return Type{x.DType, x.Shape.With(axes[0], size/blockLen)}, nil
}

func inferScaled(in []Type, a *Attrs) ([]Type, error) {
	want, err := scaleType(in[0], a.Axes)
	if err == nil && !in[1].Equal(want) && (len(a.Axes) > 0 || !broadcasts(in[1], in[0])) {
		err = fmt.Errorf("%v takes a scale of type %v, got %v", in[0], want, in[1])
	}
	return in[:1], cmp.Or(err, checkFormat(a))
}

func broadcasts(from, to Type) bool {
	return from.DType == to.DType && from.Rank() > 0 &&
		slices.EqualFunc(from.Shape, to.Shape, func(size, full int) bool { return size == 1 || size == full })
}

// byLongAxis is byAxis, with no label for an axis of size 1.
func byLongAxis(v *Value) factors {
	return byAxis(v, slices.DeleteFunc(lists.Iota(v.Rank()), func(axis int) bool { return v.Shape[axis] > 1 })...)
}

// blocked splits an axis into blocks and their elements.
func blocked(s Shape, axis int) Shape {
	return slices.Insert(s.With(axis, s[axis]/blockLen), axis+1, blockLen)
}

// byBlock factors the first operand of n so that its blocks stay whole.
func byBlock(n *Node) factors {
	x, axis := n.In[0], n.Axes[0]
	return splitAxis(x, axis, factor(axisLabel(axis), x.Shape[axis]/blockLen), whole(blockLen))
}

func shardScaled(n *Node) *mesh.Rule {
	if len(n.Axes) == 0 {
		return ruleOf(byAxis(n.In[0]), byAxis(n.In[0]), byLongAxis(n.In[1]))
	}
	return ruleOf(byBlock(n), byBlock(n), byAxis(n.In[1]))
}

// scaleOfEach repeats scales so that each element of x has its own.
func (b *Builder) scaleOfEach(x, scale *Value, axes []int) *Value {
	if len(axes) == 0 {
		if scale.Len() == 1 {
			scale = b.Reshape(scale)
		}
		return b.Broadcast(scale, x.Shape)
	}
	shape := blocked(x.Shape, axes[0])
	return b.Reshape(b.Broadcast(b.Reshape(scale, shape.With(axes[0]+1, 1)...), shape), x.Shape...)
}

// InfToNaN replaces infinities by NaN, which a rounding to FP8 does not saturate.
func (b *Builder) InfToNaN(x *Value) *Value { return b.Op(Add, x, b.Scalar(Mul, x, 0)) }

// rounded rounds x to an 8-bit type, unless it is known to fit.
func (b *Builder) rounded(x *Value, to DType) *Value {
	if x.RoundedTo() == to {
		return x
	}
	return b.Op(to.Rounding(), x)
}

// floorPower is the greatest power of two that is at most x, for x from 2^-127 on.
func (b *Builder) floorPower(x *Value) *Value {
	up := b.Op(CeilE8M0, x)
	return b.Op(Select, b.Op(Gt, up, x), b.Scalar(Mul, up, 0.5), up)
}

func decomposeDequantize(b *Builder, n *Node) []*Value {
	descale := n.In[1]
	if len(n.Axes) > 0 {
		descale = b.rounded(descale, E8M0)
	}
	codes := b.rounded(n.In[0], n.Format)
	descale = b.scaleOfEach(codes, descale, n.Axes)
	if n.CanonicalDequantize() || codes.Rank() == 0 { // the descale of a scalar cannot have its shape
		return []*Value{b.Op(Mul, codes, descale)}
	}
	return []*Value{b.With(Dequantize, Attrs{Format: n.Format}, codes, descale)}
}

func decomposeScaleFor(b *Builder, n *Node) []*Value {
	amax := n.In[0]
	quotient := b.Op(Div, b.Fill(amax.Type, math.Ldexp(n.Format.Largest(), -n.Count)), amax)
	usable := b.Scalar(Gt, b.Op(Min, amax, quotient), 0) // an infinite maximum has a quotient of 0
	scale := b.Scalar(Min, quotient, maxScale)
	if n.Count > 0 {
		scale = b.Scalar(Max, scale, 1/maxScale)
	}
	if n.RoundDown {
		scale = b.floorPower(scale)
	}
	return []*Value{b.Op(Select, usable, scale, n.In[1])}
}

// evalScaleFor rounds the scale to its type. Were it more precise than a
// device's, values that fall midway between two codes would round another way.
func evalScaleFor(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
	g, err := Build(func(b *Builder) []*Value {
		t := n.Out[0].Type
		return []*Value{b.With(Convert, Attrs{Type: t}, b.Decompose(n, []*Value{b.Input(t), b.Input(t)})[0])}
	})
	if err != nil {
		return nil, err
	}
	return Eval(g, in, 0, 0)
}

func decomposeBlockScale(b *Builder, n *Node) []*Value {
	x, axis := n.In[0], n.Axes[0]
	amax := b.Reduce(ReduceMax, b.Op(Abs, b.Reshape(x, blocked(x.Shape, axis)...)), axis+1)
	var ratio *Value
	if top := n.Format.Largest(); n.RoundDown {
		ratio = b.floorPower(b.Scalar(Mul, amax, math.Ldexp(1, -math.Ilogb(top))))
	} else {
		ratio = b.Scalar(Div, amax, top)
	}
	return []*Value{b.Reshape(b.Op(CeilE8M0, ratio), n.Out[0].Shape...)}
}

func init() {
	none := func(*Builder, *Node, []*Value, []bool) []*Value { return nil }
	for i, t := range dtypes {
		if t.rounding != "" {
			defineUnary(t.rounding, func(x float64) float64 { return float64(t.decode(t.encode(float32(x)))) }, nil)
			defs[t.rounding].grad, defs[t.rounding].rounds = passGradient, DType(i)
		}
	}
	defineUnary(FiniteAbs, func(x float64) float64 {
		if math.IsNaN(x) || math.IsInf(x, 0) {
			return 0
		}
		return math.Abs(x)
	}, nil)

	defs[Quantize] = &def{
		class: Composite, traits: Quantizes, arity: 2, attrs: "format axes strict", infer: inferScaled, grad: passGradient, shard: shardScaled,
		decompose: func(b *Builder, n *Node) []*Value {
			x := n.In[0]
			if n.Strict {
				x = b.InfToNaN(x)
			}
			return []*Value{b.Op(n.Format.Rounding(), b.Op(Mul, x, b.scaleOfEach(x, n.In[1], n.Axes)))}
		},
	}
	defs[Dequantize] = &def{
		class: Composite, traits: Quantizes, arity: 2, attrs: "format axes", infer: inferScaled, grad: passGradient, shard: shardScaled,
		decompose: decomposeDequantize,
	}
	defs[AbsMax] = &def{
		class: Composite, traits: Quantizes, arity: 1, attrs: "axes", grad: none,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if len(a.Axes) > 0 {
				return defs[ReduceMax].infer(in, a)
			}
			t, err := scaleType(in[0], nil)
			return []Type{t}, err
		},
		decompose: func(b *Builder, n *Node) []*Value {
			if len(n.Axes) > 0 {
				return []*Value{b.Reduce(ReduceMax, b.Op(Abs, n.In[0]), n.Axes...)}
			}
			return []*Value{b.Reshape(b.Reduce(ReduceMax, b.Op(Abs, n.In[0]), lists.Iota(n.In[0].Rank())...), 1)}
		},
		shard: func(n *Node) *mesh.Rule {
			rule := ruleOf(byLongAxis(n.Out[0]), byAxis(n.In[0]))
			rule.Max = true
			return rule
		},
	}
	defs[ScaleFor] = &def{
		class: Composite, traits: Quantizes, arity: 2, attrs: "format count round_down", grad: none,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if a.Count < 0 || a.Count > maxMargin {
				return nil, fmt.Errorf("the margin is %d; it must lie in [0, %d]", a.Count, maxMargin)
			}
			out, err := sameFloat(in, a)
			return out, cmp.Or(err, checkFormat(a))
		},
		decompose: decomposeScaleFor, eval: evalScaleFor, shard: byPosition,
	}
	defs[BlockScale] = &def{
		class: Composite, traits: Quantizes, arity: 1, attrs: "format axes round_down", grad: none,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			t, err := scaleType(in[0], a.Axes)
			return []Type{t}, cmp.Or(err, checkAxes(in[0], a.Axes, 1), checkFormat(a))
		},
		decompose: decomposeBlockScale,
		shard: func(n *Node) *mesh.Rule {
			rule := ruleOf(byAxis(n.Out[0]), byBlock(n))
			rule.Refusal = fmt.Sprintf("MXFP8 blocks run along axis %d, so each rank's share of that must be a multiple of %d", n.Axes[0], blockLen)
			return rule
		},
	}
}
