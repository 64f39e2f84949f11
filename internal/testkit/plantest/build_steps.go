package plantest

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// GEMM multiplies a by b, whose layouts give the sizes.
func GEMM(a, b plan.Matrix, epilogue *plan.Loop) *plan.GEMM {
	return &plan.GEMM{Batch: a.Batch.Len(), M: a.Rows.Len(), N: b.Cols.Len(), K: a.Cols.Len(), A: a, B: b, Epilogue: *epilogue}
}

// MatMul stores a·b in out, after applying the given ops in order. With none the GEMM is plain.
func MatMul(a, b plan.Matrix, out plan.View, ops ...graph.Op) *plan.GEMM {
	e := Loop(out.Rows.Len(), out.Cols.Len(), a.Buffer.DType)
	x := e.Accumulator()
	for _, op := range ops {
		x = e.Apply(op, x)
	}
	return GEMM(a, b, e.Store(plan.Each, out, x))
}

// DenseMatMul is MatMul on row-major matrices of one type, each in a buffer of its own.
func DenseMatMul(d graph.DType, m, n, k int, ops ...graph.Op) *plan.GEMM {
	return MatMul(plan.Matrix{View: Dense(d, m, k)}, plan.Matrix{View: Dense(d, k, n)}, Dense(d, m, n), ops...)
}

// Indexed makes the buffers of a gather, a scatter or an overwrite.
func Indexed(outer, size, count, inner int, table, selection graph.DType) plan.Indexed {
	return plan.Indexed{
		Outer: outer, Size: size, Count: count, Inner: inner,
		Table: Buffer(table, outer*size*inner), Selection: Buffer(selection, outer*count*inner), Indices: Buffer(graph.I64, count),
	}
}
