package nn

import (
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// Reduction says how the losses of rows become a result.
type Reduction int

const (
	// Mean gives a scalar: the sum of the rows' losses, divided by the number of rows that count,
	// or by the sum of their weights. It is 0 where that is 0.
	Mean Reduction = iota
	// Sum gives a scalar: the sum of the rows' losses.
	Sum
	// PerRow gives each row's loss, in the shape of the labels.
	PerRow
)

// CrossEntropyOptions adjusts CrossEntropy. The zero value gives the plain mean.
type CrossEntropyOptions struct {
	// Smoothing, from 0 to 1, is the share of each target that is spread evenly over all classes.
	Smoothing float64
	// Weights, if not nil, multiplies each row's loss. It has the logits' dtype, and one element for each row.
	Weights   *G.Node
	Reduction Reduction
}

// CrossEntropy is the loss of a classifier: -log softmax(logits)[label] for each row, reduced as opts says.
// The classes lie along the last axis of logits, and labels has one Int, Int64 or Int32 for each row, in any shape.
//
// A row whose label is negative does not count: its loss and its gradient are 0. A label past the last class
// fails the run, with an error that names its row.
//
// If a large matrix of logits comes from a matmul and nothing else needs it, a fusegraph machine
// computes it, the loss and the gradients a block of rows at a time.
func CrossEntropy(logits, labels *G.Node, opts CrossEntropyOptions) (*G.Node, error) {
	if opts.Reduction < Mean || opts.Reduction > PerRow {
		return nil, fmt.Errorf("nn.CrossEntropy: there is no reduction %d; use Mean, Sum or PerRow", opts.Reduction)
	}
	operands := G.Nodes{logits, labels}
	if opts.Weights != nil {
		operands = append(operands, opts.Weights)
	}
	name := fmt.Sprintf("nn.CrossEntropy(%v, %s)", opts.Smoothing, [...]string{"mean", "sum", "per row"}[opts.Reduction])
	return apply(name, opts.body, operands...)
}

func (o CrossEntropyOptions) body(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
	logits := rowsAlong(b, in[0], resolve(b, in[0], -1))
	rows := logits.Dim(0)
	if !in[1].DType.IsInt() || in[1].Len() != rows {
		b.Fail(fmt.Errorf("logits of type %v need %d integer labels, got %v", in[0].Type, rows, in[1].Type))
	}
	labels := b.With(graph.CheckLabels, graph.Attrs{Count: logits.Dim(1)}, b.Convert(b.Reshape(in[1], rows), graph.I64))
	losses := b.With(graph.CrossEntropy, graph.Attrs{Value: o.Smoothing}, logits, labels)
	weights := b.Scalar(graph.Ge, b.Convert(labels, logits.DType), 0)
	if o.Weights != nil {
		if in[2].DType != logits.DType || in[2].Len() != rows {
			b.Fail(fmt.Errorf("logits of type %v need %d weights of that dtype, got %v", in[0].Type, rows, in[2].Type))
		}
		weights = b.Op(graph.Select, weights, b.Reshape(in[2], rows), b.Fill(weights.Type, 0))
		losses = b.Op(graph.Mul, losses, weights)
	}
	if o.Reduction == PerRow {
		return b.Reshape(losses, in[1].Shape...)
	}
	sum := b.Reduce(graph.ReduceSum, losses, 0)
	if o.Reduction == Mean {
		total := b.Reduce(graph.ReduceSum, weights, 0)
		sum = b.Op(graph.Mul, sum, reciprocalOrZero(b, total))
	}
	return b.Reshape(sum)
}

// reciprocalOrZero never divides by 0, so its gradient is finite too.
func reciprocalOrZero(b *graph.Builder, x *graph.Value) *graph.Value {
	one := b.Fill(x.Type, 1)
	return b.Op(graph.Select, x, b.Op(graph.Div, one, b.Op(graph.Select, x, x, one)), b.Fill(x.Type, 0))
}
