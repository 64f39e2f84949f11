package graph

import (
	"fmt"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// The loss of a classifier, whose logits are [rows, classes] and whose labels are one I64 for each row.
const (
	// CrossEntropy takes logits and labels, and gives each row's -Σ target·log_softmax(logits). A row's target is
	// 1-Value at its label, plus Value/classes everywhere. A row whose label is negative gives 0, whatever it
	// holds. It does not check that labels are below the number of classes.
	CrossEntropy Op = "cross_entropy"
	// CrossEntropyGrad takes logits, labels and the gradient of the rows' losses, and gives that of the logits.
	CrossEntropyGrad Op = "cross_entropy_grad"
	// CrossEntropyAndGrad has the operands of CrossEntropyGrad, and gives its result and then that of CrossEntropy.
	CrossEntropyAndGrad Op = "cross_entropy_and_grad"
)

// CheckLabels is the identity on a vector of I64. It fails the run if one is Count or more, or if Strict and one is negative.
const CheckLabels Op = "check_labels"

// exactF32 bounds the integers that a float32 holds.
const exactF32 = 1 << 24

// labelMasks gives a column that is 1 in the rows that count, and a matrix that is 1 at their labels.
func (b *Builder) labelMasks(logits Type, labels *Value) (counted, hit *Value) {
	t := logits
	if t.Dim(1) > exactF32 {
		t.DType = F64
	}
	column := b.Reshape(b.Convert(labels, t.DType), t.Dim(0), 1)
	// A comparison with a constant leaves its operand to be computed where it is used.
	hit = b.Scalar(Eq, b.Op(Sub, b.Iota(t, 1), b.Broadcast(column, t.Shape)), 0)
	return b.Convert(b.Scalar(Ge, column, 0), logits.DType), b.Convert(hit, logits.DType)
}

func decomposeCrossEntropy(b *Builder, n *Node) []*Value {
	x, smoothing := n.In[0], n.Value
	counted, hit := b.labelMasks(x.Type, n.In[1])
	shift, _, sum := b.exponentials(x, 1)
	loss := b.Op(Log, b.Scalar(Max, sum, 0.5))
	less := func(term *Value, weight float64) {
		if weight != 0 { // a logit may be -Inf
			loss = b.Op(Sub, loss, b.Scalar(Mul, term, weight))
		}
	}
	less(b.Op(Sub, b.Reduce(ReduceSum, b.where(hit, x), 1), shift), 1-smoothing)
	less(b.Reduce(ReduceSum, b.Op(Sub, x, b.Broadcast(shift, x.Shape)), 1), smoothing/float64(x.Dim(1)))
	return []*Value{b.Reshape(b.where(counted, loss), x.Dim(0))}
}

func decomposeCrossEntropyGrad(b *Builder, n *Node) []*Value {
	x, smoothing := n.In[0], n.Value
	along := func(column *Value) *Value { return b.Broadcast(column, x.Shape) }
	counted, hit := b.labelMasks(x.Type, n.In[1])
	_, exps, sum := b.exponentials(x, 1)
	least := smoothing / float64(x.Dim(1))
	target := b.Op(Select, hit, b.Fill(x.Type, 1-smoothing+least), b.Fill(x.Type, least))
	probability := b.Op(Mul, exps, along(b.Op(Div, b.Fill(sum.Type, 1), b.Scalar(Max, sum, 0.5))))
	dx := b.Op(Mul, b.Op(Sub, probability, target), along(b.Reshape(n.In[2], x.Dim(0), 1)))
	return []*Value{b.where(along(counted), dx)}
}

// inferLosses checks logits and labels, and returns the type of the rows' losses.
func inferLosses(in []Type, a *Attrs) (Type, error) {
	logits, labels := in[0], in[1]
	if logits.Rank() != 2 || !logits.DType.IsFloat() || !labels.Equal(Type{I64, logits.Shape[:1]}) {
		return Type{}, fmt.Errorf("want a floating-point matrix and an i64 for each of its rows, got %v and %v", logits, labels)
	}
	if !(a.Value >= 0 && a.Value <= 1) {
		return Type{}, fmt.Errorf("the label smoothing is %v; it must lie in [0, 1]", a.Value)
	}
	return Type{logits.DType, labels.Shape}, nil
}

// byWholeRows is the sharding rule of an op whose operands and result are matrices and vectors with the same rows.
func byWholeRows(n *Node) *mesh.Rule {
	rows := func(v *Value) factors { return byAxis(v, 1) }
	return ruleOf(rows(n.Out[0]), lists.Map(n.In, rows)...)
}

func init() {
	defs[CrossEntropy] = &def{
		class: Composite, traits: Nonlinear, arity: 2, attrs: "value",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			losses, err := inferLosses(in, a)
			return []Type{losses}, err
		},
		decompose: decomposeCrossEntropy, shard: byWholeRows,
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			return b.With(CrossEntropyGrad, *n.Attrs, n.In[0], n.In[1], dy)
		}),
	}
	defs[CrossEntropyGrad] = &def{
		class: Composite, traits: Nonlinear, arity: 3, attrs: "value",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			losses, err := inferLosses(in, a)
			if err == nil && !in[2].Equal(losses) {
				err = fmt.Errorf("want a gradient of type %v, got %v", losses, in[2])
			}
			return in[:1], err
		},
		decompose: decomposeCrossEntropyGrad, shard: byWholeRows,
	}
	defs[CrossEntropyAndGrad] = &def{
		class: Composite, traits: Nonlinear, arity: 3, attrs: "value",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			_, err := defs[CrossEntropyGrad].infer(in, a)
			return []Type{in[0], in[2]}, err
		},
		decompose: func(b *Builder, n *Node) []*Value {
			return []*Value{b.With(CrossEntropyGrad, *n.Attrs, n.In...), b.With(CrossEntropy, *n.Attrs, n.In[:2]...)}
		},
	}
	// It has no sharding rule, so every rank checks all labels, and names the same row.
	defs[CheckLabels] = &def{
		class: Other, traits: Fails, arity: 1, attrs: "count strict",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if in[0].DType != I64 || in[0].Rank() != 1 || a.Count < 1 {
				return nil, fmt.Errorf("want a vector of i64 and a positive count, got %v and %d", in[0], a.Count)
			}
			return in, nil
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			for row, label := range lists.Map(in[0], wordInt) {
				if label >= int64(n.Count) || label < 0 && n.Strict {
					return nil, fmt.Errorf("row %d: index %d is outside [0, %d)", row, label, n.Count)
				}
			}
			return in, nil
		},
	}
}
