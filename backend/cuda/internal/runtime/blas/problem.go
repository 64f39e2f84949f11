// Package blas runs plain GEMMs with cuBLASLt, and those that add to a sum.
package blas

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Call is a GEMM in the library's terms, D = op(A)·op(B) + C, all column-major.
type Call struct {
	A, B, D kernel.Pointer
	C       kernel.Pointer // laid out as D; it has no buffer if nothing is added
	Problem
}

// Problem is what the choice of an algorithm depends on.
type Problem struct {
	batch   int
	a, b, d matrixLayout
	tf32    bool
}

// matrixLayout describes a batch of column-major matrices, as they are stored.
type matrixLayout struct {
	dtype       graph.DType
	rows, cols  int
	leading     int
	batchStride int
	transposed  bool // the GEMM uses its transpose
	alignment   int  // of every matrix's first element, in bytes
}

// maxBatch is the grid's limit, beyond which the library has few kernels or none.
const maxBatch = 65535

// Describe puts p in the library's terms, if it is a plain or an adding GEMM whose
// types and layouts the library takes. It needs no GPU.
func Describe(p *plan.GEMM) (Call, bool) {
	if out, plain := p.Plain(); plain {
		return describeInto(p, out)
	}
	addend, out, adds := p.Added()
	if !adds {
		return Call{}, false
	}
	call, ok := describeInto(p, out)
	bits := addend.Offset*addend.Buffer.DType.Size() | call.d.alignment
	call.C, call.d.alignment = kernel.At(addend.Buffer, addend.Offset), bits&-bits
	return call, ok
}

func describeInto(p *plan.GEMM, out plan.Matrix) (Call, bool) {
	if p.Batch > maxBatch || !typesFit(p.A.Buffer.DType, p.Epilogue.Compute, out.Buffer.DType) {
		return Call{}, false
	}
	if call, ok := columnMajor(p, operand{p.A, p.M, p.K}, operand{p.B, p.K, p.N}, operand{out, p.M, p.N}); ok {
		return call, true
	}
	// A row-major result is the column-major result of Bᵀ·Aᵀ.
	return columnMajor(p, operand{p.B, p.K, p.N}.flipped(), operand{p.A, p.M, p.K}.flipped(), operand{out, p.M, p.N}.flipped())
}

// Reads reports whether the library could multiply p's operands, whatever the epilogue then does.
func Reads(p *plan.GEMM) bool {
	ok := p.Batch <= maxBatch && typesFit(p.A.Buffer.DType, p.Epilogue.Compute, p.Epilogue.Compute)
	operands := []operand{{p.A, p.M, p.K}, {p.B, p.K, p.N}}
	if p.B2 != nil {
		operands = append(operands, operand{*p.B2, p.K, p.N})
	}
	for _, x := range operands {
		_, fits := x.eitherWay()
		ok = ok && fits
	}
	return ok
}

func typesFit(in, accumulator, out graph.DType) bool {
	if in == graph.F64 {
		return accumulator == graph.F64 && out == graph.F64
	}
	return in.IsFloat() && in.Size() > 1 && accumulator == graph.F32 && (out == in || out == graph.F32)
}

func columnMajor(p *plan.GEMM, a, b, d operand) (Call, bool) {
	la, okA := a.eitherWay()
	lb, okB := b.eitherWay()
	ld, okD := d.stored()
	return Call{A: a.start(), B: b.start(), D: d.start(), Problem: Problem{p.Batch, la, lb, ld, p.TF32 && la.dtype == graph.F32}}, okA && okB && okD
}

type operand struct {
	plan.Matrix
	rows, cols int
}

func (x operand) start() kernel.Pointer { return kernel.At(x.Buffer, x.Offset) }

func (x operand) flipped() operand {
	x.Rows, x.Cols, x.rows, x.cols = x.Cols, x.Rows, x.cols, x.rows
	return x
}

func (x operand) eitherWay() (matrixLayout, bool) {
	if l, ok := x.stored(); ok {
		return l, true
	}
	l, ok := x.flipped().stored()
	l.transposed = true
	return l, ok
}

// stored describes x if its columns are contiguous and do not overlap.
func (x operand) stored() (matrixLayout, bool) {
	down, okDown := x.Rows.Stride()
	across, okAcross := x.Cols.Stride()
	batch, okBatch := x.Batch.Stride()
	if x.cols == 1 {
		across = x.rows
	}
	ok := okDown && okAcross && okBatch && (down == 1 || x.rows == 1) && across >= x.rows && batch >= 0 &&
		min(x.rows, x.cols) > 0 && max(across, x.cols) <= math.MaxInt32
	size := x.Buffer.DType.Size()
	bits := x.Offset*size | batch*size | plan.Align
	return matrixLayout{dtype: x.Buffer.DType, rows: x.rows, cols: x.cols, leading: across, batchStride: batch, alignment: bits & -bits}, ok
}
