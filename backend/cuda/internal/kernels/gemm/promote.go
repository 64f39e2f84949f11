package gemm

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// interval is the number of elements of K between p's promotions, or 0 if it needs
// none. It is Promote, rounded down until it divides a step or is whole steps.
func interval(p *plan.GEMM) int {
	switch {
	case scaled(p):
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
		{schedule: together, tileM: 128, width: 256, slice: 128},
		{schedule: together, tileM: 256, width: 128, slice: 128},
		{schedule: together, tileM: 128, width: 192, slice: 192},
		{schedule: together, tileM: 128, width: 128, slice: 128},
		{schedule: together, tileM: 128, width: 64, slice: 64},
		{schedule: alone, tileM: 64, width: 256, slice: 128},
		{schedule: alone, tileM: 64, width: 128, slice: 128},
		{schedule: alone, tileM: 64, width: 64, slice: 64},
	}
	unslicedTiles = []config{
		{schedule: together, tileM: 128, width: 192, slice: 192},
		{schedule: together, tileM: 128, width: 128, slice: 128},
		{schedule: alone, tileM: 64, width: 128, slice: 128},
		{schedule: alone, tileM: 64, width: 64, slice: 64},
	}
	scaledTiles = []config{
		{schedule: together, tileM: 128, width: 128, slice: 128, scaled: true},
		{schedule: alone, tileM: 64, width: 128, slice: 128, scaled: true},
		{schedule: alone, tileM: 64, width: 64, slice: 64, scaled: true},
	}
)

func (p *problem) tiles() []config {
	switch {
	case inTF32(p.GEMM):
		return turnedTiles
	case scaled(p.GEMM):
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

// promotionRegisters estimates what a thread needs beside its sums while it promotes:
// a part, its scales, and what it has fetched for the epilogue.
func (p *problem) promotionRegisters(c config) int {
	if c.slice == 0 {
		return 0
	}
	part, loads := c.slice/2, p.epilogue.loads
	if c.scaled {
		part += c.slice/4 + 2
	}
	return 20 + part + p.chunks(c)*(count(loads, mask)+2*count(loads, vector)) + 2*count(loads, column)
}

// promotionCycles is the least time that a step's promotions leave it.
func (p *problem) promotionCycles(c config) float64 {
	if c.slice == 0 {
		return 0
	}
	const scaledCost = 3.8 // of adding an element, against 1 without scales
	const latency = 100    // from a part's last product to the next one's first
	promotions := float64(p.depth) / float64(p.promote)
	adding := promotions * float64(c.sums())
	if c.scaled {
		adding *= scaledCost
	}
	// A warpgroup's own products take four cycles for each sum.
	alone := 4*float64(c.sums()) + adding + promotions*float64(2*c.sums()/c.slice*latency)
	return max(alone, adding*float64(c.consumers()))
}
