package gemm

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// endsAligned reports whether TMA may store the rows of v. It writes whole pieces of
// arch.TMAAlign bytes, even past the last column, so what it overruns must be padding.
func endsAligned(v plan.View) bool {
	n := v.Cols.Len()
	return codegen.RoundUp(n, aligned(v.Buffer.DType))-n <= v.Slack()
}

// isUnalignedMatrix reports whether v is for csrc/sm90/gemm_unaligned.cuh: 16-bit, with long contiguous runs that start or end off TMA's boundaries.
func isUnalignedMatrix(v plan.View) bool {
	d, run := v.Buffer.DType, v.Cols.Inner()
	return sixteenBit(d) && run.Stride == 1 && run.Size > 2*aligned(d) && v.Cols.Len() >= boxRows &&
		(codegen.Run(v, aligned(d)) < aligned(d) || !endsAligned(v))
}

// unalignedStores writes the members of the struct Epilogue that describe those.
func (e *epilogue) unalignedStores() string {
	var which, where string
	for k, a := range on(e.stores, staged) {
		if a.unaligned {
			which += fmt.Sprintf("k == %d || ", k)
			where += fmt.Sprintf("k == %d ? reinterpret_cast<u16*>(body.%s) : ", k, e.body.Address(a.view))
		}
	}
	return fmt.Sprintf(`  static FG_INLINE bool stores_unaligned(int k) { return %sfalse; }
  FG_INLINE u16* unaligned_at(int k, Index row, Index col) const { return %snullptr; }
`, which, where)
}

// libraryAlignment is the part of its usual speed that cuBLASLt keeps on p. It has only
// slow kernels for a matrix whose lines start or end off TMA's boundaries.
func (p *problem) libraryAlignment() float64 {
	if p.A.Buffer.DType == graph.F32 && !p.TF32 { // its FMA kernels take any
		return 1
	}
	unit := aligned(p.A.Buffer.DType)
	ragged := func(m plan.Matrix) bool {
		if contiguous(m.View) {
			return m.Cols.Len()%unit != 0
		}
		return m.Rows.Len()%unit != 0
	}
	out, plain := p.WithoutSum().Plain()
	if p.N%unit != 0 || ragged(p.A) || slices.ContainsFunc(p.Rights(), ragged) || plain && contiguous(out.View) && codegen.Run(out.View, unit) < unit {
		return unalignedLibrarySpeed
	}
	return 1
}

const unalignedLibrarySpeed = 0.25
