package lower

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// widenHeads adds columns of zeros to the heads of attention, where their rows would otherwise be unaligned. Those
// change no score, and give only further columns of the results, which are cut off.
func widenHeads(g *graph.Graph, opts plan.Options) (*graph.Graph, error) {
	a := opts.Target.Traits().Alignment
	if !slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return headUnit(n, a, opts.Storage) > 0 }) {
		return g, nil
	}
	uncut := map[*graph.Value]*graph.Value{} // the backward step reads the forward one's result as it was
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		unit := headUnit(n, a, opts.Storage)
		if unit == 0 {
			return nil
		}
		in, operands, results := slices.Clone(in), []int{0, 1, 2}, 1
		if n.Op == graph.AttentionGrad {
			operands, results = append(operands, dOutOperand), 3
			if wide := uncut[in[outOperand]]; wide != nil {
				in[outOperand] = wide
			}
			in[outOperand] = withZeros(b, in[outOperand], unit)
		}
		for _, i := range operands {
			in[i] = withZeros(b, in[i], unit)
		}
		out := slices.Clone(b.Node(n.Op, *n.Attrs, in...).Out)
		for i, wide := range out[:results] {
			out[i] = b.Slice(wide, 3, 0, 1, n.Out[i].Dim(3))
			uncut[out[i]] = wide
		}
		return out
	})
}

// headUnit is the number of columns to whose multiples n's heads are worth widening, or 0 if they are not.
func headUnit(n *graph.Node, a plan.Alignment, storage graph.DType) int {
	if !n.Op.Has(graph.Attends) || n.In[0].DType != graph.F32 || a.CopyMultiplies == 0 {
		return 0
	}
	q, k, v, unit := n.In[0], n.In[1], n.In[2], a.Bytes/cmp.Or(storage, graph.F32).Size()
	aligned := q.Dim(3)%unit == 0 && v.Dim(3)%unit == 0
	reused := min(q.Dim(2)*q.Dim(1)/k.Dim(1), k.Dim(2)) >= a.CopyReuse && q.Len()*k.Dim(2) >= a.CopyMultiplies
	if aligned || !reused || slices.ContainsFunc(n.In[:3], isQuantized) {
		return 0
	}
	return unit
}

// isQuantized reports whether v is a view of FP8 codes, with or without their descales.
func isQuantized(v *graph.Value) bool {
	for v.Node.Op.Class() == graph.View {
		v = v.Node.In[0]
	}
	return v.Node.Op == graph.Dequantize || v.RoundedTo() != 0
}

func withZeros(b *graph.Builder, x *graph.Value, unit int) *graph.Value {
	lacking := (unit - x.Dim(3)%unit) % unit
	if lacking == 0 {
		return x
	}
	return b.Concat(3, x, b.Fill(graph.Type{DType: x.DType, Shape: append(slices.Clone(x.Shape[:3]), lacking)}, 0))
}
