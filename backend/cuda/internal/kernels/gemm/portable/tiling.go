package portable

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	blockThreads = 256 // kGemmThreads
	minTile      = 32
	maxTile      = 128
	// accumulatorLimit bounds the bytes of a block's accumulators: they take 64 registers a thread, and then
	// pass through shared memory, of which every card has 99 KiB.
	accumulatorLimit = 64 << 10
)

// tiling says how a GEMM is shared among blocks.
type tiling struct {
	m, n, depth        int
	splits, splitDepth int    // K is cut into splits ranges, all but the last of splitDepth
	core               string // of csrc/sm80/gemm_cores.cuh
}

func (t tiling) tiles(p *plan.GEMM) int {
	return p.Batch * codegen.CeilDiv(p.M, t.m) * codegen.CeilDiv(p.N, t.n)
}

func (t tiling) accumulatorBytes(p *plan.GEMM) int {
	return len(p.Rights()) * t.m * t.n * p.Epilogue.Compute.Size()
}

// resident asks for two blocks on a SM where 128 registers are plenty.
func (t tiling) resident(p *plan.GEMM) int {
	if t.accumulatorBytes(p) < accumulatorLimit {
		return 2
	}
	return 1
}

// sharedBytes bounds the size of GemmStorage, whichever way its tiles lie.
func (t tiling) sharedBytes(p *plan.GEMM) int {
	const padding, unusedTile = 16, 8
	tile := func(outer int) int {
		return outer*t.depth*tileType(p.A.Buffer.DType).Size() + max(outer, t.depth)*padding
	}
	stage := tile(t.m) + len(p.Rights())*tile(t.n) + tile(unusedTile)
	return max(2*stage, t.accumulatorBytes(p)+len(p.Rights())*t.m*padding)
}

// chooseTiling takes the largest tile that fits the GEMM and still occupies
// the card. Where K is long it prefers to split that, which keeps the tile's reuse.
func chooseTiling(p *plan.GEMM, gpu arch.Arch) tiling {
	side := func(extent int) int { return min(max(codegen.CeilPow2(extent), minTile), maxTile) }
	t := tiling{m: side(p.M), n: side(p.N), depth: 16, core: "FmaCore"}
	switch d := tileType(p.A.Buffer.DType); {
	case d.Size() == 2 && p.Epilogue.Compute == graph.F32:
		t.depth, t.core = 32, "MmaCore"
	case d == graph.F64 && p.Epilogue.Compute == graph.F64:
		t.core = "Float64Core"
	}
	steps := codegen.CeilDiv(p.K, t.depth)
	mostSplits := 1
	if p.B2 == nil { // the gate needs all of K for both B and B2
		mostSplits = max(steps/int(gpu.GEMM.PortableSplitSteps), 1)
	}
	for t.accumulatorBytes(p) > accumulatorLimit || (t.tiles(p)*mostSplits < gpu.SMs && max(t.m, t.n) > minTile) {
		if t.m > t.n {
			t.m /= 2
		} else {
			t.n /= 2
		}
	}
	splits := 1
	if t.tiles(p) < gpu.SMs {
		splits = min(2*gpu.SMs/t.tiles(p), mostSplits)
	}
	t.splitDepth = codegen.CeilDiv(steps, splits) * t.depth
	t.splits = codegen.CeilDiv(p.K, t.splitDepth)
	return t
}
