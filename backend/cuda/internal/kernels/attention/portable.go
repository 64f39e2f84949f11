package attention

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// WarpRows is the height of a warp's accumulator, with mma as with wgmma.
	WarpRows = 16
	// PortableWarps is the most warps in a block of the portable kernels.
	PortableWarps = 4
	// TilePadding is the number of elements that keep a PaddedTile's rows in different banks.
	TilePadding = 8
)

// portableTiling is the T of sm80/attention.cuh.
type portableTiling struct {
	warps     int // each takes WarpRows queries
	keys      int // in a tile
	valueCols int // of the output, for one block
}

func (t portableTiling) sharedBytes(a *plan.Attention) int {
	size := a.Q.Buffer.DType.Size()
	return (WarpRows*t.warps+t.keys)*(codegen.RoundUp(a.Dim, 16)+TilePadding)*size + t.keys*(t.valueCols*size+16)
}

// choosePortable takes the largest tiles that fit the registers, then shrinks
// them until two blocks share an SM, or failing that until one fits.
func choosePortable(a *plan.Attention, gpu arch.Arch) (portableTiling, error) {
	t := portableTiling{warps: min(PortableWarps, codegen.CeilDiv(a.Queries, WarpRows)), keys: 32, valueCols: codegen.RoundUp(a.ValueDim, 16)}
	switch elem := a.Q.Buffer.DType; {
	case elem == graph.F64:
		const mostCols = 128
		t.keys, t.valueCols = 16, codegen.RoundUp(codegen.CeilDiv(a.ValueDim, codegen.CeilDiv(a.ValueDim, mostCols)), 16)
	case elem == graph.F32 && t.valueCols > 128:
		t.keys = 16
	case t.valueCols <= 64, t.valueCols <= 128 && (elem != graph.F32 || a.TF32):
		t.keys = 64
	}
	t.keys = min(t.keys, codegen.RoundUp(a.Keys, 16))
	if t.sharedBytes(a) > gpu.SharedBytes/2 {
		t.keys = codegen.RoundUp(t.keys/2, 16)
	}
	for t.warps > 1 && t.sharedBytes(a) > gpu.SharedBytes {
		t.warps--
	}
	if need := t.sharedBytes(a); need > gpu.SharedBytes {
		return t, fmt.Errorf("heads of size %d in %v need %d bytes of shared memory, and this GPU has %d; use smaller heads or a narrower type",
			a.Dim, a.Q.Buffer.DType, need, gpu.SharedBytes)
	}
	return t, nil
}

const portableTilingSource = "struct Tiling { static constexpr int kWarps = %d, kKeys = %d, kValueCols = %d, kSharedBytes = %d; };\n"

// kernel has a block for each item, and lacks its parameters and statements.
func (t portableTiling) kernel(a *plan.Attention) codegen.Kernel {
	items := a.Batch * a.Heads * codegen.CeilDiv(a.Queries, WarpRows*t.warps) * codegen.CeilDiv(a.ValueDim, t.valueCols)
	return codegen.Kernel{
		Name: "attention_portable", Header: "sm80/attention.cuh",
		Definitions: ProblemSource(a) + fmt.Sprintf(portableTilingSource, t.warps, t.keys, t.valueCols, t.sharedBytes(a)),
		Blocks:      min(items, math.MaxInt32), Threads: arch.WarpSize * t.warps, SharedBytes: t.sharedBytes(a),
	}
}

func (t portableTiling) add(s *codegen.Sequence, a *plan.Attention) {
	markLiveTiles(s, a, WarpRows*t.warps, t.keys)
	o, k := OperandsOf(a), t.kernel(a)
	k.Statements = fmt.Sprintf("PortableAttention<Problem, Tiling>{%s, %s}.run();",
		Bind(&k, o.Q.In("q"), o.K.In("k"), o.V.In("v"), o.Out.Out("out")), BindOptional(&k, a))
	s.Add(k)
	repairOutput(s, a)
}
