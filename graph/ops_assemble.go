package graph

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Ops that place their operands' elements in a new tensor.
const (
	Concat Op = "concat" // joins along the one axis in Axes
	// Pad undoes a Slice: the result, of Attrs.Type, holds the operand at Start
	// and Step, and Value everywhere else.
	Pad Op = "pad"
	// Gather takes a table and a vector of I64 indices into the one axis in Axes.
	Gather Op = "gather"
	// Scatter undoes a Gather: it adds each slice of its first operand, at the
	// index that its second gives, into zeros of Attrs.Type.
	Scatter Op = "scatter"
	// Overwrite takes a table, slices for it, and distinct I64 indices into the one
	// axis in Axes. It gives the table with those slices replaced; an index of -1
	// replaces none.
	Overwrite Op = "overwrite"
)

// Concat joins parts along an axis.
func (b *Builder) Concat(axis int, parts ...*Value) *Value {
	if len(parts) == 1 {
		return parts[0]
	}
	return b.With(Concat, Attrs{Axes: []int{axis}}, parts...)
}

// around gives the number of elements before, on and after an axis.
func around(s Shape, axis int) (outer, size, inner int) {
	return s[:axis].Len(), s[axis], s[axis+1:].Len()
}

func gathered(table, indices Type, axes []int) (Type, error) {
	if indices.DType != I64 || indices.Rank() != 1 || table.DType == Bool {
		return Type{}, fmt.Errorf("want a table of numbers and a vector of i64, got %v and %v", table, indices)
	}
	if err := checkAxes(table, axes, 1); err != nil {
		return Type{}, err
	}
	return Type{table.DType, table.Shape.With(axes[0], indices.Len())}, nil
}

// eachIndexed calls f with every pair of positions in a table and in its selection.
func eachIndexed(table Shape, axis int, indices []float64, f func(inTable, inSelection int)) error {
	outer, size, inner := around(table, axis)
	for j, w := range indices {
		index := wordInt(w)
		if index < 0 || index >= int64(size) {
			return fmt.Errorf("row %d: index %v is outside [0, %d)", j, index, size)
		}
		for i := range outer * inner {
			o, k := i/inner, i%inner
			f((o*size+int(index))*inner+k, (o*len(indices)+j)*inner+k)
		}
	}
	return nil
}

// shardConcat has ranks split each part, and join their shards of the parts.
func shardConcat(n *Node) *mesh.Rule {
	axis := n.Axes[0]
	sizes := lists.Map(n.In, func(part *Value) int { return part.Shape[axis] })
	period, ratio := factor(axisLabel(axis), layout.GCD(sizes...)), mesh.RatioOf(sizes)
	var all []factors
	for _, v := range slices.Concat(n.Out, n.In) {
		if periods := whole(v.Shape[axis] / period.Size); ratio == "" {
			all = append(all, splitAxis(v, axis, periods, period))
		} else {
			all = append(all, splitAxis(v, axis, period, periods))
		}
	}
	all[0][axis].Ratio = ratio
	return ruleOf(all[0], all[1:]...)
}

// selected factors the slices and the indices of a Gather or a Scatter. If ranks
// split the table's indexed axis, each serves only the indices that it holds.
func selected(n *Node, selection *Value) (ofSelection, ofIndices factors) {
	index := factor(-1, n.In[1].Len())
	return splitAxis(selection, n.Axes[0], index), factors{index}
}

func init() {
	defs[Concat] = &def{
		class: Other, arity: -1, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if err := checkAxes(in[0], a.Axes, 1); err != nil {
				return nil, err
			}
			axis, total := a.Axes[0], 0
			for _, t := range in {
				if t.DType != in[0].DType || t.Rank() != in[0].Rank() || !slices.Equal(t.Shape.With(axis, 0), in[0].Shape.With(axis, 0)) {
					return nil, fmt.Errorf("want operands that differ only on axis %d, got %v", axis, in)
				}
				total += t.Shape[axis]
			}
			return []Type{{in[0].DType, in[0].Shape.With(axis, total)}}, nil
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			outer, _, _ := around(n.Out[0].Shape, n.Axes[0])
			out := make([]float64, 0, n.Out[0].Len())
			for o := range outer {
				for _, part := range in {
					run := len(part) / outer
					out = append(out, part[o*run:(o+1)*run]...)
				}
			}
			return [][]float64{out}, nil
		},
		grad: func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value {
			var grads []*Value
			axis, start := n.Axes[0], 0
			for _, part := range n.In {
				grads = append(grads, b.Slice(dy[0], axis, start, 1, part.Shape[axis]))
				start += part.Shape[axis]
			}
			return grads
		},
		shard: shardConcat,
	}
	defs[Pad] = &def{
		class: Other, arity: 1, attrs: "type start step value",
		infer: func(in []Type, a *Attrs) ([]Type, error) { return []Type{a.Type}, checkSlice(a.Type, in[0], a) },
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			out := slices.Repeat([]float64{word(n.Type.DType, n.Value)}, n.Type.Len())
			eachWalked(layout.Slice(n.Type.Shape, n.In[0].Shape, n.Start, n.Step), func(i, at int) { out[at] = in[0][i] })
			return [][]float64{out}, nil
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			return b.With(Slice, Attrs{Type: n.In[0].Type, Start: n.Start, Step: n.Step}, dy)
		}),
		shard: func(n *Node) *mesh.Rule {
			part, base := periods(n, n.In[0], n.Out[0])
			return ruleOf(base, part)
		},
	}
	defs[Gather] = &def{
		class: Other, arity: 2, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			t, err := gathered(in[0], in[1], a.Axes)
			return []Type{t}, err
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			out := make([]float64, n.Out[0].Len())
			return [][]float64{out}, eachIndexed(n.In[0].Shape, n.Axes[0], in[1], func(t, s int) { out[s] = in[0][t] })
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			return b.With(Scatter, Attrs{Type: n.In[0].Type, Axes: n.Axes}, dy, n.In[1])
		}),
		shard: func(n *Node) *mesh.Rule {
			selection, indices := selected(n, n.Out[0])
			return ruleOf(selection, byAxis(n.In[0]), indices)
		},
	}
	defs[Scatter] = &def{
		class: Other, arity: 2, attrs: "type axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			want, err := gathered(a.Type, in[1], a.Axes)
			if err == nil && (!want.Equal(in[0]) || !want.DType.IsFloat()) {
				err = fmt.Errorf("want a floating-point first operand of type %v, got %v", want, in[0])
			}
			return []Type{a.Type}, err
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			out := make([]float64, n.Type.Len())
			return [][]float64{out}, eachIndexed(n.Type.Shape, n.Axes[0], in[1], func(t, s int) { out[t] += in[0][s] })
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value { return b.With(Gather, Attrs{Axes: n.Axes}, dy, n.In[1]) }),
		shard: func(n *Node) *mesh.Rule {
			selection, indices := selected(n, n.In[0])
			return ruleOf(byAxis(n.Out[0]), selection, indices)
		},
	}
}

func init() {
	defs[Overwrite] = &def{
		class: Other, arity: 3, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			return defs[Scatter].infer(in[1:], &Attrs{Type: in[0], Axes: a.Axes})
		},
		eval: func(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
			out, indices := slices.Clone(in[0]), slices.Clone(in[2])
			for j := range indices {
				if wordInt(indices[j]) == -1 {
					indices[j] = 0
				}
			}
			_, _, inner := around(n.Out[0].Shape, n.Axes[0])
			return [][]float64{out}, eachIndexed(n.Out[0].Shape, n.Axes[0], indices, func(t, s int) {
				if wordInt(in[2][s/inner%len(indices)]) != -1 {
					out[t] = in[1][s]
				}
			})
		},
		grad: func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value {
			at, rows := b.Convert(n.In[2], F64), n.In[1]
			written := b.Convert(b.Scalar(Ge, at, 0), rows.DType)
			each := b.Reshape(written, slices.Repeat(Shape{1}, rows.Rank()).With(n.Axes[0], at.Len())...)
			taken := b.With(Gather, *n.Attrs, dy[0], b.Convert(b.Scalar(Max, at, 0), I64))
			return []*Value{b.With(Overwrite, *n.Attrs, dy[0], b.Fill(rows.Type, 0), n.In[2]), b.where(b.Broadcast(each, rows.Shape), taken)}
		},
		shard: func(n *Node) *mesh.Rule {
			table := byAxis(n.In[0])
			return ruleOf(table, table, byAxis(n.In[1], n.Axes...), byAxis(n.In[2], 0))
		},
	}
	Fails.give(Gather, Scatter, Overwrite)
}
