package backward

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
)

// accumulatorRegisters is the most that a thread gives to the gradients that it owns.
const accumulatorRegisters = 128

// pass is one launch of the main kernel, with the depth of each of its rings.
type pass struct {
	dK, dV            bool // dQ comes with dK
	swapping          bool // Q and dOut trade two buffers
	k, v, q, dOut, dS int
}

// passes computes dK and dV together if a thread's share of both fits the registers.
func (t tiling) passes(p problem, gpu arch.Arch) []pass {
	if (p.width()+p.valueWidth())/2 <= accumulatorRegisters {
		return []pass{t.deepened(p, gpu, pass{dK: true, dV: true})}
	}
	return []pass{t.deepened(p, gpu, pass{dV: true}), t.deepened(p, gpu, pass{dK: true})}
}

// deepened starts from the shallowest rings that work, and adds stages in the
// order of their worth while shared memory lasts.
func (t tiling) deepened(p problem, gpu arch.Arch, s pass) pass {
	s.k, s.v, s.q, s.dOut, s.dS = 1, 1, 2, 2, 1
	s.swapping = t.sharedBytes(p, s) > gpu.SharedBytes
	rings := []*int{&s.dS, &s.k, &s.v, &s.q, &s.dOut}
	switch {
	case s.swapping:
		rings = rings[:1]
	case !s.dK:
		rings = []*int{&s.dOut, &s.k}
	case t.queryTile == shortTile:
		rings = []*int{&s.dS, &s.q, &s.k, &s.v, &s.dOut}
	}
	for _, depth := range rings {
		if *depth++; t.sharedBytes(p, s) > gpu.SharedBytes {
			*depth--
		}
	}
	return s
}

// sharedBytes is the size of GradStorage.
func (t tiling) sharedBytes(p problem, s pass) int {
	const jobsAndBarriers = 512
	elems := s.k*keyTile*p.width() + t.queryTile*(s.q*p.width()+s.dOut*p.valueWidth())
	if s.swapping {
		elems = s.k*keyTile*p.width() + t.queryTile*s.q*max(p.width(), p.valueWidth())
	}
	if s.dK {
		elems += keyTile * (s.v*p.valueWidth() + s.dS*t.queryTile)
	}
	return codegen.RoundUp(2*elems+s.q*t.statsBytes()+jobsAndBarriers, 1024)
}

// statsBytes is the size of RowStats.
func (t tiling) statsBytes() int { return 2 * 4 * t.queryTile }
