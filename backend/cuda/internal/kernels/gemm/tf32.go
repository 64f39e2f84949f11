package gemm

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// inTF32 reports whether p is for csrc/sm90/gemm_tf32.cuh, which accumulates the transposed result and transposes it back.
func inTF32(p *plan.GEMM) bool { return p.TF32 && p.A.Buffer.DType == graph.F32 }

var transposedTiles = []config{
	{schedule: cooperative, tileM: 256, width: 128, transposed: true},
	{schedule: cooperative, tileM: 128, width: 256, transposed: true},
	{schedule: cooperative, tileM: 192, width: 128, transposed: true},
	{schedule: cooperative, tileM: 128, width: 128, transposed: true},
	{schedule: cooperative, tileM: 64, width: 256, transposed: true},
	{schedule: cooperative, tileM: 64, width: 128, transposed: true},
	{schedule: oneConsumer, tileM: 64, width: 64, transposed: true},
}

// chunkAccumulators is the number that each thread passes through shared memory at once.
const chunkAccumulators = 16

// copyLeft makes p read a K-major copy of A, as a weight's gradient must. To
// spare memory, it refuses an A that is larger than B, unless cuBLASLt would be slow on it.
func (p *problem) copyLeft() (err error) {
	if p.M > p.N && LineFactor(p.GEMM) == aligned(graph.F32) {
		return fmt.Errorf("in TF32, A must be contiguous along K if m=%d is over n=%d", p.M, p.N)
	}
	from, batch, stride := p.A.View, p.a.Sizes[2], codegen.RoundUp(p.K, aligned(graph.F32))
	to := plan.Matrix{View: plan.Dense(&plan.Buffer{DType: graph.F32, Len: batch * p.M * stride}, batch*p.M, p.K)}
	to.Rows = layout.Of(batch*p.M, stride)
	if batch > 1 {
		from.Rows = layout.Concat(p.A.Batch, from.Rows)
	}
	p.copying = plan.Fill(batch*p.M, p.K, graph.F32, plan.Instr{Kind: plan.Load, View: from}, to.View)
	to.Batch, to.Rows, _ = to.Rows.Split(p.M)
	p.a, err = operandOf("the copy of A", to, to.Rows, to.Cols)
	return err
}

// transposeBytes is the size of the two padded chunks through which accumulators are transposed.
func (c config) transposeBytes() int {
	if !c.transposed {
		return 0
	}
	rows := arch.WarpgroupThreads * c.consumers() * chunkAccumulators / c.width
	return 2 * rows * (c.width + 4) * 4
}

// packWidth is the number of columns that a thread finishes at once: 16 bytes, or a whole Philox block.
func packWidth(l *plan.Loop) int {
	if slices.ContainsFunc(l.Instrs, func(in plan.Instr) bool { return in.Kind == plan.Keep }) {
		return codegen.RaggedWidth(l, codegen.KeepsPerBlock)
	}
	return codegen.RaggedWidth(l, codegen.VectorBytes/4)
}

// matrices are the accesses that have an element of their own in each row and column.
func matrices(all []access) []access {
	return slices.DeleteFunc(on(all, direct), func(a access) bool { return a.view.Rows.Fixed() || a.view.Cols.Fixed() })
}

func contiguous(v plan.View) bool { return v.Cols.Inner().Stride == 1 }
