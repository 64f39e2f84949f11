package gemm

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// promotion says how a warpgroup moves FP8 sums into float32: see csrc/gemm_promote.cuh.
type promotion struct {
	slice   int  // columns that the tensor cores sum at once
	parts   int  // slices that a thread has registers for; 0 if nothing is promoted
	holdsA  bool // A is read into registers, once for all slices
	ordered bool
	scaled  bool // MXFP8
}

func (m promotion) suffix() string {
	if m.parts == 0 {
		return ""
	}
	text := fmt.Sprintf("-parts%dx%d", m.parts, m.slice)
	if m.holdsA {
		text += "-held"
	}
	if m.ordered {
		text += "-ordered"
	}
	return text
}

func (m promotion) partRegisters() int {
	if m.holdsA {
		return m.parts*m.slice/2 + 16
	}
	return m.parts * m.slice / 2
}

// interval is the number of elements of K between p's promotions, or 0 if it needs
// none. It is Promote, rounded down until it divides a step or is whole steps.
func interval(p *plan.Product) int {
	switch {
	case scaled(p):
		return plan.Block
	case !p.A.Buffer.DType.IsFP8() || p.Promote <= 0 || p.Promote >= p.K:
		return 0
	case p.Promote >= rowBytes:
		return p.Promote / rowBytes * rowBytes
	}
	return max(plan.Block, emit.CeilPow2(p.Promote+1)/2)
}

// The tiles for promotions within a step, for those that are steps apart, and for MXFP8.
var (
	slicedTiles = []config{
		{schedule: together, tileM: 128, width: 256, promotion: promotion{slice: 128, parts: 1, holdsA: true}},
		{schedule: together, tileM: 128, width: 256, promotion: promotion{slice: 128, parts: 1}},
		{schedule: together, tileM: 256, width: 128, promotion: promotion{slice: 128, parts: 1}},
		{schedule: together, tileM: 128, width: 192, promotion: promotion{slice: 192, parts: 1}},
		{schedule: together, tileM: 128, width: 128, promotion: promotion{slice: 128, parts: 1}},
		{schedule: together, tileM: 128, width: 64, promotion: promotion{slice: 64, parts: 1}},
		{schedule: alone, tileM: 64, width: 256, promotion: promotion{slice: 128, parts: 1}},
		{schedule: alone, tileM: 64, width: 128, promotion: promotion{slice: 128, parts: 1}},
		{schedule: alone, tileM: 64, width: 64, promotion: promotion{slice: 64, parts: 1}},
	}
	unslicedTiles = []config{
		{schedule: together, tileM: 128, width: 192, promotion: promotion{slice: 192, parts: 1}},
		{schedule: together, tileM: 128, width: 128, promotion: promotion{slice: 128, parts: 1}},
		{schedule: alone, tileM: 64, width: 128, promotion: promotion{slice: 128, parts: 1}},
		{schedule: alone, tileM: 64, width: 64, promotion: promotion{slice: 64, parts: 1}},
	}
	scaledTiles = []config{
		{schedule: together, tileM: 128, width: 128, promotion: promotion{slice: 64, parts: 2, holdsA: true, scaled: true}},
		{schedule: alone, tileM: 64, width: 128, promotion: promotion{slice: 64, parts: 2, scaled: true}},
		{schedule: alone, tileM: 64, width: 64, promotion: promotion{slice: 64, parts: 2, scaled: true}},
	}
)

func (p *problem) tiles() []config {
	switch {
	case scaled(p.Product):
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

// keptRegisters estimates what a thread needs beside its sums and parts, while it promotes.
func (p *problem) keptRegisters(c config) int {
	if c.parts == 0 {
		return 0
	}
	loads := p.epilogue.loads
	return 20 + p.chunks(c)*(count(loads, mask)+2*count(loads, vector))
}

// promotionCycles is the least time that a step's promotions leave it.
func (p *problem) promotionCycles(c config) float64 {
	if c.parts == 0 {
		return 0
	}
	const latency = 100 // from a part's last product to the next one's first
	promotions := float64(p.depth) / float64(p.promote)
	adding := promotions * float64(c.sums())
	if c.scaled {
		adding *= 2.3
	}
	// A warpgroup's own products take four cycles for each sum.
	alone := 4*float64(c.sums()) + adding + promotions*float64(2*c.sums()/c.slice*latency)
	return max(alone/float64(c.parts), adding*float64(c.consumers()))
}
