package rules

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// multiples is the property of 0, step, 2·step and so on.
func multiples(step int) probe.Property {
	return probe.Property{Name: fmt.Sprint("multiples of ", step), Holds: func(i int, x float64) bool { return x == float64(i*step) }}
}

// inOwnRow is the property of indices into a flat matrix that each lies in the row of its position.
// Or it lies in none, and so fails the run in any case.
func inOwnRow(rows, cols int) probe.Property {
	return probe.Property{Name: fmt.Sprint("in own row ", rows, cols), Holds: func(row int, x float64) bool {
		return x >= float64(row*cols) && x < float64((row+1)*cols) || x < 0 || x >= float64(rows*cols)
	}}
}

// labelsOfIndices returns the checked columns of indices into a flat matrix, if they take one element of each row.
// What is added to the rows' starts is taken for labels, so one that would reach into another row fails the run.
func labelsOfIndices(m *match.Match, indices *graph.Value, cols int) *graph.Value {
	b, rows := m.B, indices.Len()
	checked := func(labels *graph.Value) *graph.Value {
		return b.With(graph.CheckLabels, graph.Attrs{Count: cols, Strict: true}, b.Convert(b.Reshape(labels, rows), graph.I64))
	}
	if sum, _ := view.Peel(indices, view.Reshapes); sum.Node.Op == graph.Add {
		for i, labels := range sum.Node.In {
			if startsRows(m, sum.Node.In[1-i], cols) {
				return checked(labels)
			}
		}
	}
	if rows > 1 && !m.Inputs.Each(indices, inOwnRow(rows, cols)) {
		return nil
	}
	indices = b.Convert(indices, graph.I64)
	return checked(b.Op(graph.Sub, indices, b.Scalar(graph.Mul, b.Iota(indices.Type, 0), float64(cols))))
}

// startsRows reports whether v holds the index at which each row starts.
func startsRows(m *match.Match, v *graph.Value, cols int) bool {
	if product, _ := view.Peel(v, view.Reshapes); product.Node.Op == graph.Mul {
		for i, positions := range product.Node.In {
			if step, ok := product.Node.In[1-i].Uniform(); ok && step == float64(cols) {
				return m.Inputs.Each(positions, multiples(1))
			}
		}
	}
	return m.Inputs.Each(v, multiples(cols))
}

// labelsOfOneHot returns the labels if targets compares one for each row with the numbers of the classes.
// A label that is no class gives a row of zeros, and so becomes -1.
func labelsOfOneHot(m *match.Match, targets *graph.Value, cols int) *graph.Value {
	b, rows := m.B, targets.Len()/cols
	hot, _ := view.Peel(targets, []graph.Op{graph.Reshape, graph.Convert})
	if hot.Node.Op != graph.Eq {
		return nil
	}
	for i, v := range hot.Node.In {
		labels := columnOf(v, cols)
		classes, at := view.Of(hot.Node.In[1-i], view.Repetitions)
		if labels == nil || labels.DType == graph.Bool || classes.Len() != cols ||
			!at.Equal(layout.Join(0, layout.Of(rows, 0), layout.Of(cols, 1))) || !m.Inputs.Each(classes, multiples(1)) {
			continue
		}
		labels = b.Reshape(labels, rows)
		valid := b.Op(graph.Mul, b.Scalar(graph.Ge, labels, 0), b.Scalar(graph.Le, labels, float64(cols-1)))
		if labels.DType.IsFloat() {
			valid = b.Op(graph.Mul, valid, b.Op(graph.Le, labels, b.Op(graph.Floor, labels)))
		}
		return b.Convert(b.Op(graph.Select, valid, labels, b.Fill(labels.Type, -1)), graph.I64)
	}
	return nil
}
