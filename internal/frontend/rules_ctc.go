package frontend

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
)

// impossible stands for the logarithm of 0. Unlike -Inf it keeps gradients finite.
const impossible = -1e30

// ctc builds the forward recursion of connectionist temporal classification,
// unrolled over time. Its grid has a row for each sequence, and a column for each
// state: the even states are blanks, and state 2i+1 is label i. It computes in
// float64, which also holds the indices.
type ctc struct {
	call
	grid graph.Type
}

func ctcLoss(c call) *graph.Value {
	logProbs, targets := c.in[0], c.in[1]
	if logProbs.Rank() != 3 || c.in[2].Len() != logProbs.Dim(1) || c.in[3].Len() != logProbs.Dim(1) ||
		targets.Rank() != 1 && (targets.Rank() != 2 || targets.Dim(0) != logProbs.Dim(1)) {
		c.Fail(fmt.Errorf("CTCLoss wants log-probabilities [time, batch, labels], targets [batch, length] or [total] "+
			"and two lengths [batch], got %v, %v, %v and %v", logProbs.Type, targets.Type, c.in[2].Type, c.in[3].Type))
	}
	steps, batch := logProbs.Dim(0), logProbs.Dim(1)
	// A target longer than the input has no alignment, so needs no states.
	k := ctc{c, graph.Type{DType: graph.F64, Shape: graph.Shape{batch, 2*min(targets.Dim(-1), steps) + 1}}}
	inputLength, targetLength := c.Reshape(c.float(2), batch, 1), c.Reshape(c.float(3), batch, 1)
	state, last := c.Iota(k.grid, 1), k.spread(c.Scalar(graph.Mul, targetLength, 2))
	labels := k.labels(state, last, targetLength)
	emitted := k.emissions(labels, inputLength)

	// A path may skip a blank only between different labels.
	skips := c.Op(graph.Ne, labels, k.shift(labels, 2, 0))
	alpha := k.or(c.Scalar(graph.Eq, state, 0), c.Fill(k.grid, 0), impossible)
	for t := range steps {
		next := k.logSum(alpha, k.shift(alpha, 1, impossible), k.or(skips, k.shift(alpha, 2, impossible), impossible))
		next = c.Op(graph.Add, next, c.Reshape(c.Slice(emitted, 0, t, 1, 1), k.grid.Shape...))
		alpha = c.Op(graph.Select, c.Scalar(graph.Gt, k.spread(inputLength), float64(t)), next, alpha)
	}

	end := func(back float64) *graph.Value {
		return c.Reduce(graph.ReduceMax, k.or(c.Op(graph.Eq, c.Scalar(graph.Add, state, back), last), alpha, impossible), 1)
	}
	loss := c.Op(graph.Neg, k.logSum(end(0), end(1)))
	loss = c.Op(graph.Select, c.Scalar(graph.Ge, loss, -impossible/2), c.Fill(loss.Type, math.Inf(1)), loss)
	if G.Reduction(c.op.int("reduction")) == G.ReductionMean {
		loss = c.Op(graph.Div, loss, c.Scalar(graph.Mul, c.Scalar(graph.Max, targetLength, 1), float64(batch)))
	}
	return c.Reduce(graph.ReduceSum, loss, 0)
}

// labels gives each state's label: 0 for a blank, and past the end of the target.
func (k ctc) labels(state, last, targetLength *graph.Value) *graph.Value {
	targets, batch := k.float(1), k.grid.Dim(0)
	position := k.Op(graph.Floor, k.Scalar(graph.Mul, state, 0.5))
	isLabel := k.Op(graph.Mul, k.Op(graph.Ne, k.Scalar(graph.Mul, position, 2), state), k.Op(graph.Lt, state, last))
	first := k.Scalar(graph.Mul, k.Iota(k.grid, 0), float64(targets.Dim(-1)))
	if targets.Rank() == 1 { // the targets lie end to end
		pairs := graph.Type{DType: graph.F64, Shape: graph.Shape{batch, batch}}
		earlier := k.or(k.Op(graph.Lt, k.Iota(pairs, 1), k.Iota(pairs, 0)), k.Broadcast(k.Reshape(targetLength, batch), pairs.Shape), 0)
		first = k.spread(k.Reduce(graph.ReduceSum, earlier, 1))
	}
	found := k.gather(k.Reshape(targets, targets.Len()), k.or(isLabel, k.Op(graph.Add, first, position), 0))
	return k.or(isLabel, k.Reshape(found, k.grid.Shape...), 0)
}

// emissions gives each state's log-probability at each time, as [time, batch·states].
// A label or an input length out of range becomes the index -1, which fails the run.
func (k ctc) emissions(labels, inputLength *graph.Value) *graph.Value {
	logProbs := k.in[0]
	steps, classes := logProbs.Dim(0), float64(logProbs.Dim(2))
	valid := k.Op(graph.Mul, k.Scalar(graph.Ge, labels, 0), k.Scalar(graph.Lt, labels, classes))
	valid = k.Op(graph.Mul, valid, k.Scalar(graph.Le, k.spread(inputLength), float64(steps)))
	index := k.or(valid, k.Op(graph.Add, k.Scalar(graph.Mul, k.Iota(k.grid, 0), classes), labels), -1)
	emitted := k.gather(k.Reshape(logProbs, steps, logProbs.Len()/steps), index)
	return k.Scalar(graph.Max, k.Convert(emitted, graph.F64), impossible)
}

func (k ctc) gather(table, index *graph.Value) *graph.Value {
	indices := k.Convert(k.Reshape(index, index.Len()), graph.I64)
	return k.With(graph.Gather, graph.Attrs{Axes: []int{table.Rank() - 1}}, table, indices)
}

func (k ctc) spread(column *graph.Value) *graph.Value { return k.Broadcast(column, k.grid.Shape) }

// or is x where cond holds, and otherwise a constant.
func (k ctc) or(cond, x *graph.Value, otherwise float64) *graph.Value {
	return k.Op(graph.Select, cond, x, k.Fill(x.Type, otherwise))
}

// shift moves each row of x to the right.
func (k ctc) shift(x *graph.Value, by int, fill float64) *graph.Value {
	a := graph.Attrs{Type: k.grid, Start: []int{0, by}, Step: []int{1, 1}, Value: fill}
	return k.With(graph.Pad, a, k.Slice(x, 1, 0, 1, k.grid.Dim(1)-by))
}

// logSum is the logarithm of the sum of the terms' exponentials.
func (k ctc) logSum(terms ...*graph.Value) *graph.Value {
	largest := terms[0]
	for _, x := range terms[1:] {
		largest = k.Op(graph.Max, largest, x)
	}
	sum := k.Op(graph.Exp, k.Op(graph.Sub, terms[0], largest))
	for _, x := range terms[1:] {
		sum = k.Op(graph.Add, sum, k.Op(graph.Exp, k.Op(graph.Sub, x, largest)))
	}
	return k.Op(graph.Add, largest, k.Op(graph.Log, sum))
}
