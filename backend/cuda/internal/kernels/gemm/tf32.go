package gemm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// inTF32 reports whether p is for csrc/sm90/gemm_tf32.cuh, which sums the transposed product and turns it back.
func inTF32(p *plan.GEMM) bool { return p.TF32 && p.A.Buffer.DType == graph.F32 }

var turnedTiles = []config{
	{schedule: together, tileM: 256, width: 128, turned: true},
	{schedule: together, tileM: 128, width: 256, turned: true},
	{schedule: together, tileM: 192, width: 128, turned: true},
	{schedule: together, tileM: 128, width: 128, turned: true},
	{schedule: together, tileM: 64, width: 256, turned: true},
	{schedule: together, tileM: 64, width: 128, turned: true},
	{schedule: alone, tileM: 64, width: 64, turned: true},
}

const (
	turnedSums = 16 // that each thread passes through shared memory at once
	// loadRegisters is how many a thread may fill with loads before it waits for one.
	loadRegisters = 48
)

// copyLeft makes p read a copy of A that runs along K, as a weight's gradient must. To
// spare memory, it refuses an A that is larger than B.
func (p *problem) copyLeft() error {
	if p.M > p.N {
		return fmt.Errorf("in TF32 a left operand with more rows than the result has columns must be contiguous along K, and %v is not", p.A)
	}
	from, batch, stride := p.A.View, p.a.Sizes[2], ceilDiv(p.K, aligned(graph.F32))*aligned(graph.F32)
	to := plan.Matrix{View: plan.Dense(&plan.Buffer{DType: graph.F32, Len: batch * p.M * stride}, batch*p.M, p.K)}
	to.Rows = layout.Layout{{Size: batch * p.M, Stride: stride}}.Coalesce()
	if batch > 1 {
		from.Rows = slices.Concat(p.A.Batch, from.Rows).Coalesce()
	}
	copying, err := loop.Recipe(&plan.Loop{
		Rows: batch * p.M, Cols: p.K, Compute: graph.F32,
		Instrs: []plan.Instr{{Kind: plan.Load, View: from}}, Stores: []plan.Store{{View: to.View}},
	}, "gemm_transpose", p.gpu)
	if err != nil {
		return err
	}
	to.Batch, to.Rows, _ = to.Rows.Split(p.M)
	p.copying = copying.Launches
	p.a, err = operandOf(to, to.Rows, to.Cols)
	return err
}

// copyCycles is how long that copy takes.
func (p *problem) copyCycles() float64 {
	if p.copying == nil {
		return 0
	}
	return launchCycles + memoryCycles(2*float64(p.a.Base.Buffer.Bytes()))
}

// libraryTF32 gives cuBLASLt's efficiency and its extra cycles. Both are worse for
// each operand that does not run along K.
func (p *problem) libraryTF32() (efficiency, extra float64) {
	const slowStart = 6000
	switch alongA, alongB := p.copying == nil, p.b[0].kMajor; {
	case alongA && alongB:
		return 0.95, 0
	case alongA || alongB:
		return 0.87, slowStart
	}
	return 0.56, slowStart
}

// turnBytes is the size of the two padded chunks through which sums are turned.
func (c config) turnBytes() int {
	if !c.turned {
		return 0
	}
	rows := 128 * c.consumers() * turnedSums / c.width
	return 2 * rows * (c.width + 4) * 4
}

// packWidth is the number of columns that a thread finishes at once: 16 bytes, or a whole Philox block.
func packWidth(l *plan.Loop) int {
	if slices.ContainsFunc(l.Instrs, func(in plan.Instr) bool { return in.Kind == plan.Keep }) {
		return codegen.Pow2Factor(l.Cols, keepsPerBlock)
	}
	return codegen.Pow2Factor(l.Cols, codegen.VectorBytes/4)
}

// packRegisters is what the loads of one pack take.
func (e *epilogue) packRegisters() int {
	n := 0
	for _, a := range on(e.loads, direct) {
		if a.view.Cols.Fixed() {
			n++
		} else {
			n += e.width * ceilDiv(a.view.Buffer.DType.Size(), 4)
		}
	}
	return n
}

func (e *epilogue) packsAtOnce() int {
	n := 4
	for n > 1 && n*e.packRegisters() > loadRegisters {
		n /= 2
	}
	return n
}

// turnedRegisters estimates what a thread needs besides its sums.
func (e *epilogue) turnedRegisters() int {
	return 32 + e.packsAtOnce()*e.packRegisters() + e.width*(1+len(e.stores)) + 8*min(e.slowDraws(), 2)
}

// matrices are the accesses that have an element of their own in each row and column.
func matrices(all []access) []access {
	return slices.DeleteFunc(on(all, direct), func(a access) bool { return a.view.Rows.Fixed() || a.view.Cols.Fixed() })
}

func contiguous(v plan.View) bool { return v.Cols[len(v.Cols)-1].Stride == 1 }

// turnedFinishCycles is how long the epilogue of one tile takes.
func (p *problem) turnedFinishCycles(c config) float64 {
	const chunkLatency, loadLatency, drawCost, lanes = 150, 400, 80, 128
	e, elements := p.epilogue, float64(c.tileM*p.tileN(c))
	issue := 2 + float64(drawCost*e.slowDraws())/float64(e.width)
	for _, in := range e.loop.Instrs {
		if in.Kind == plan.Apply {
			issue += opCost(in.Op)
		}
	}
	moving := 0.0
	for _, a := range matrices(slices.Concat(e.loads, e.stores)) {
		if contiguous(a.view) {
			moving += float64(a.view.Buffer.DType.Size()) / storeBytes
		} else {
			moving++ // a sector for each element
		}
	}
	latency := float64(c.sums() / turnedSums * (chunkLatency + loadLatency*min(count(e.loads, direct), 1)))
	return max(latency+elements*issue/lanes, elements*moving)
}

// turnedSource defines the struct Epilogue of csrc/sm90/gemm_tf32_epilogue.cuh.
func (e *epilogue) turnedSource() string {
	const form = `%sstruct Epilogue {
  struct Body : Generated {
    FG_INLINE void warm(Index row, Index col) const { %s }
  };
  using Index = Body::Index;
  static constexpr int kPacksAtOnce = %d;
  Body body;
  FG_INLINE Body::Loaded load(Index row, Index col) const { return {%s}; }
  FG_INLINE void swap(Body::Loaded& loaded, SumsRow<Body::kWidth> sums) const { %s }
};
`
	var warm strings.Builder
	for _, a := range matrices(e.loads) {
		if contiguous(a.view) {
			fmt.Fprintf(&warm, "prefetch_to_l2(%s);", e.body.Address(a.view))
		}
	}
	loads := list(e.loads, ", ", func(k int, a access) string {
		if a.route == swapped {
			return "{}"
		}
		return e.gathered(k, a)
	})
	swaps := list(on(e.loads, swapped), " ", func(_ int, a access) string {
		return fmt.Sprintf("loaded.r%d = sums.swapped<%d>();", a.index, e.loop.Instrs[a.index].Swap)
	})
	return fmt.Sprintf(form, e.body.Struct("Generated", e.width), &warm, e.packsAtOnce(), loads, swaps)
}
