package graph

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Reductions over Attrs.Axes, which ascend. The reduced axes stay, with size 1.
const (
	ReduceSum Op = "reduce_sum"
	ReduceMax Op = "reduce_max" // each of several equal maxima gets the whole gradient
)

// Normalizations over the one axis in Attrs.Axes. A row that is -Inf throughout
// has a softmax of 0 and a log-softmax of -Inf.
const (
	Softmax    Op = "softmax"
	LogSoftmax Op = "log_softmax"
)

// MatMul multiplies [..., M, K] by [..., K, N], whose leading axes are equal.
const MatMul Op = "matmul"

// Reduce applies ReduceSum or ReduceMax over the given axes, in any order; over none it returns x.
func (b *Builder) Reduce(op Op, x *Value, axes ...int) *Value {
	if len(axes) == 0 {
		return x
	}
	return b.With(op, Attrs{Axes: slices.Sorted(slices.Values(axes))}, x)
}

// spread reduces x, and repeats the result to x's shape.
func (b *Builder) spread(op Op, x *Value, axes ...int) *Value {
	return b.Broadcast(b.Reduce(op, x, axes...), x.Shape)
}

// exponentials returns the parts of a softmax: a finite shift that keeps the
// exponentials of x from overflowing, those exponentials, and their sum.
func (b *Builder) exponentials(x *Value, axis int) (shift, exps, sum *Value) {
	shift = b.Scalar(Max, b.Reduce(ReduceMax, x, axis), lowest(x.DType))
	exps = b.Op(Exp, b.Op(Sub, x, b.Broadcast(shift, x.Shape)))
	return shift, exps, b.Reduce(ReduceSum, exps, axis)
}

func lowest(d DType) float64 {
	if d == F64 {
		return -math.MaxFloat64
	}
	return -math.MaxFloat32
}

func reduction(combine Op, identity float64, grad func(b *Builder, n *Node, dy *Value) *Value) *def {
	return &def{
		class: Other, arity: 1, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if _, err := sameNumbers(in, a); err != nil {
				return nil, err
			}
			if err := checkAxes(in[0], a.Axes, 0); err != nil {
				return nil, err
			}
			shape := slices.Clone(in[0].Shape)
			for _, axis := range a.Axes {
				shape[axis] = 1
			}
			return []Type{{in[0].DType, shape}}, nil
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			shape, d := n.Out[0].Shape, n.Out[0].DType
			start := wordsOf(NewTensor(Type{DType: d}, []float64{identity})) // -Inf truncates to the least integer
			out, f := slices.Repeat(start, shape.Len()), combine.onWords(d)
			eachWalked(layout.Broadcast(shape, n.In[0].Shape), func(i, at int) { out[at] = f(out[at], in[0][i], 0) })
			return [][]float64{out}, nil
		},
		grad: unary(grad),
		shard: func(n *Node) *mesh.Rule {
			rule := ruleOf(byAxis(n.Out[0], n.Axes...), byAxis(n.In[0]))
			rule.Max = combine == Max
			return rule
		},
	}
}

func normalization(decompose func(b *Builder, x *Value, axis int) *Value, grad func(b *Builder, n *Node, dy *Value) *Value) *def {
	return &def{
		class: Composite, traits: Nonlinear, arity: 1, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if err := checkAxes(in[0], a.Axes, 1); err != nil {
				return nil, err
			}
			return sameFloat(in, a)
		},
		decompose: func(b *Builder, n *Node) []*Value { return []*Value{decompose(b, n.In[0], n.Axes[0])} },
		grad:      unary(grad),
	}
}

func init() {
	defs[ReduceSum] = reduction(Add, 0, func(b *Builder, n *Node, dy *Value) *Value { return b.Broadcast(dy, n.In[0].Shape) })
	defs[ReduceMax] = reduction(Max, math.Inf(-1), func(b *Builder, n *Node, dy *Value) *Value {
		x := n.In[0]
		return b.where(b.Op(Eq, x, b.Broadcast(n.Out[0], x.Shape)), b.Broadcast(dy, x.Shape))
	})
	Nonlinear.give(ReduceMax)

	// A row's sum of exponentials is at least 1 unless the row is empty, so a floor of 1/2 changes only those.
	defs[Softmax] = normalization(func(b *Builder, x *Value, axis int) *Value {
		_, exps, sum := b.exponentials(x, axis)
		return b.Op(Mul, exps, b.Broadcast(b.Op(Div, b.Fill(sum.Type, 1), b.Scalar(Max, sum, 0.5)), x.Shape))
	}, func(b *Builder, n *Node, dy *Value) *Value {
		y := n.Out[0]
		return b.Op(Mul, y, b.Op(Sub, dy, b.spread(ReduceSum, b.Op(Mul, dy, y), n.Axes...)))
	})
	defs[LogSoftmax] = normalization(func(b *Builder, x *Value, axis int) *Value {
		shift, _, sum := b.exponentials(x, axis)
		return b.Op(Sub, b.Op(Sub, x, b.Broadcast(shift, x.Shape)), b.Broadcast(b.Op(Log, b.Scalar(Max, sum, 0.5)), x.Shape))
	}, func(b *Builder, n *Node, dy *Value) *Value {
		return b.Op(Sub, dy, b.Op(Mul, b.Op(Exp, n.Out[0]), b.spread(ReduceSum, dy, n.Axes...)))
	})

	defs[MatMul] = &def{
		class: Other, traits: Multiplies, arity: 2,
		infer: func(in []Type, _ *Attrs) ([]Type, error) {
			t, err := matMulType(in[0], in[1])
			return []Type{t}, err
		},
		eval: evalMatMul,
		grad: func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value {
			return []*Value{b.Op(MatMul, dy[0], b.Transpose(n.In[1])), b.Op(MatMul, b.Transpose(n.In[0]), dy[0])}
		},
		shard: func(n *Node) *mesh.Rule {
			x, y := n.In[0], n.In[1]
			k := factor(-1, x.Dim(-1))
			return ruleOf(byAxis(n.Out[0]), splitAxis(x, x.Rank()-1, k), splitAxis(y, y.Rank()-2, k))
		},
	}
}

func matMulType(x, y Type) (Type, error) {
	r := x.Rank()
	if r < 2 || y.Rank() != r || !x.DType.IsFloat() || x.DType != y.DType ||
		!slices.Equal(x.Shape[:r-2], y.Shape[:r-2]) || x.Dim(-1) != y.Dim(-2) {
		return Type{}, fmt.Errorf("cannot multiply %v by %v", x, y)
	}
	return Type{x.DType, x.Shape.With(r-1, y.Dim(-1))}, nil
}

func evalMatMul(_ *evaluator, node *Node, in [][]float64) ([][]float64, error) {
	m, k, n := node.In[0].Dim(-2), node.In[0].Dim(-1), node.In[1].Dim(-1)
	out := make([]float64, node.Out[0].Len())
	for row := range len(out) / n {
		sums := out[row*n:][:n]
		for i, x := range in[0][row*k:][:k] {
			for j, y := range in[1][(row/m*k+i)*n:][:n] {
				sums[j] += x * y
			}
		}
	}
	return [][]float64{out}, nil
}
