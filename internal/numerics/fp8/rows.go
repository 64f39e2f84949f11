package fp8

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// Rows is a value in E4M3 with an E8M0 descale for each row along its last axis.
// Descales has the shape of Codes, but for a last size of 1.
type Rows struct{ Codes, Descales *graph.Value }

// QuantizeRows gives each row of x the least descale with which nothing saturates.
// What is not finite gets the code NaN, and leaves the rest of its row as it would be.
func QuantizeRows(b *graph.Builder, x *graph.Value) Rows {
	const greatest = 240 * 0x1p120 // the last value that does not round up to 2^128, which is infinite
	x = b.Scalar(graph.Max, b.Scalar(graph.Min, b.InfToNaN(x), greatest), -greatest)
	amax := b.Reduce(graph.ReduceMax, b.Op(graph.FiniteAbs, x), x.Rank()-1)
	descales := b.Op(graph.CeilE8M0, b.Scalar(graph.Max, b.Scalar(graph.Div, amax, mem.MaxE4M3), leastDescale))
	return Rows{b.Op(graph.RoundE4M3, b.Op(graph.Div, x, b.Broadcast(descales, x.Shape))), descales}
}

// HeldRows rounds inputs that hold Rows, which lets lowering keep them in 8 bits.
func HeldRows(b *graph.Builder, codes, descales *graph.Value) Rows {
	return Rows{b.Op(graph.RoundE4M3, codes), b.Op(graph.CeilE8M0, descales)}
}

// Dequantize returns the values that r stands for.
func (r Rows) Dequantize(b *graph.Builder) *graph.Value {
	return b.Op(graph.Mul, r.Codes, b.Broadcast(r.Descales, r.Codes.Shape))
}

// FormatOf returns the 8-bit type that all of v's elements were rounded to, or 0.
func FormatOf(v *graph.Value) graph.DType {
	switch n := v.Node; {
	case n.Op.Class() == graph.View, n.Op == graph.Gather:
		return FormatOf(n.In[0])
	case n.Op != graph.Overwrite:
		return n.Op.Rounds()
	case FormatOf(n.In[0]) == FormatOf(n.In[1]):
		return FormatOf(n.In[1])
	}
	return 0
}
