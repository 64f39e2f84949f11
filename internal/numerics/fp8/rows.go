package fp8

import (
	"github.com/fusegraph/fusegraph/graph"
)

// QuantizeRows casts x to E4M3, with the least E8M0 descale for each row along its last axis with which
// nothing saturates. What is not finite gets the code NaN, and leaves the rest of its row as it would be.
func QuantizeRows(b *graph.Builder, x *graph.Value) Tensor {
	const greatest = 240 * 0x1p120 // the last value that does not round up to 2^128, which is infinite
	x = b.Scalar(graph.Max, b.Scalar(graph.Min, b.InfToNaN(x), greatest), -greatest)
	amax := b.Reduce(graph.ReduceMax, b.Op(graph.FiniteAbs, x), x.Rank()-1)
	descales := b.Op(graph.CeilE8M0, b.Scalar(graph.Max, b.Scalar(graph.Div, amax, graph.E4M3.Largest()), leastDescale))
	return Rows(b.Op(graph.RoundE4M3, b.Op(graph.Div, x, b.Broadcast(descales, x.Shape))), descales)
}

// HeldRows rounds inputs that hold what QuantizeRows gave, which lets lowering keep them in 8 bits.
func HeldRows(b *graph.Builder, codes, descales *graph.Value) Tensor {
	return Rows(b.Op(graph.RoundE4M3, codes), b.Op(graph.CeilE8M0, descales))
}

// Rows pairs the codes and descales that QuantizeRows gave.
func Rows(codes, descales *graph.Value) Tensor {
	return Tensor{Codes: codes, Descale: descales, Format: graph.E4M3}
}
