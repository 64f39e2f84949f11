package gemm

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// interval is the number of elements of K between p's promotions, or 0 if it needs
// none. It is Promote, rounded down until it divides a step or is whole steps.
func interval(p *plan.GEMM) int {
	switch {
	case p.Scaled():
		return plan.Block
	case !p.A.Buffer.DType.IsFP8() || p.Promote <= 0 || p.Promote >= p.K:
		return 0
	case p.Promote >= rowBytes:
		return p.Promote / rowBytes * rowBytes
	}
	return max(plan.Block, codegen.CeilPow2(p.Promote+1)/2)
}

// The tiles for promotions within a step, for those that are steps apart, and for MXFP8.
var (
	slicedTiles = []config{
		{schedule: cooperative, tileM: 128, width: 256, slice: 128},
		{schedule: cooperative, tileM: 256, width: 128, slice: 128},
		{schedule: cooperative, tileM: 128, width: 192, slice: 192},
		{schedule: cooperative, tileM: 128, width: 128, slice: 128},
		{schedule: cooperative, tileM: 128, width: 64, slice: 64},
		{schedule: oneConsumer, tileM: 64, width: 256, slice: 128},
		{schedule: oneConsumer, tileM: 64, width: 128, slice: 128},
		{schedule: oneConsumer, tileM: 64, width: 64, slice: 64},
	}
	unslicedTiles = []config{
		{schedule: cooperative, tileM: 128, width: 192, slice: 192},
		{schedule: cooperative, tileM: 128, width: 128, slice: 128},
		{schedule: oneConsumer, tileM: 64, width: 128, slice: 128},
		{schedule: oneConsumer, tileM: 64, width: 64, slice: 64},
	}
	scaledTiles = []config{
		{schedule: cooperative, tileM: 128, width: 128, slice: 128, scaled: true},
		{schedule: oneConsumer, tileM: 64, width: 128, slice: 128, scaled: true},
		{schedule: oneConsumer, tileM: 64, width: 64, slice: 64, scaled: true},
	}
)

func (p *problem) tiles() []config {
	switch {
	case inTF32(p.GEMM):
		return transposedTiles
	case p.Scaled():
		return scaledTiles
	case p.promote == 0:
		return tiles
	case p.promote > p.depth:
		return unslicedTiles
	}
	return slicedTiles
}

// splitsFreely reports whether splitting K would add no promotion, so that the
// tile cannot change an FP8 result by more than float32 rounding.
func (p *problem) splitsFreely() bool {
	return !p.A.Buffer.DType.IsFP8() || p.promote > 0 && p.promote <= p.depth
}
