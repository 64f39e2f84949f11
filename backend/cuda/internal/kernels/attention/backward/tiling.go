package backward

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

const (
	panelCols = 64 // tiles in shared memory are whole panels wide
	keyWarps  = 8
	// A relay counts its turns in 16 bits.
	maxRelayTurns = 1<<16 - 1
)

// tiling holds the Hopper path's choices. sm90/attention_grad_tiles.cuh explains them.
type tiling struct {
	grid
	jobHeads   int  // query heads whose dK and dV one job sums in registers
	run        int  // consecutive key tiles that start together
	headsInner bool // a job takes all its heads at one query tile before the next
	discard    bool // L2 drops a sum once it is collected
}

// tilingOf fills in the choices that only affect the L2 cache.
func tilingOf(p problem, g grid, jobHeads int) tiling {
	const run, narrow = 32, 4 * keyTile
	// Where most jobs start at the last query, they stay in step only with the heads
	// innermost. In a window that would multiply the distance between neighbouring jobs.
	toTheEnd := -p.Lo >= p.Queries*3/4 && !p.mapped()
	return tiling{grid: g, jobHeads: jobHeads, run: min(run, p.keyTiles()), headsInner: toTheEnd, discard: p.Hi-p.Lo < narrow}
}

func (p problem) width() int { return roundUp(p.Dim, panelCols) }

func (p problem) valueWidth() int { return roundUp(p.ValueDim, panelCols) }

func (t tiling) jobs(p problem) int { return p.Batch * p.Heads / t.jobHeads * p.keyTiles() }

// suitsHopper reports whether TMA and 16-byte accesses can reach every tensor, in 16 bits,
// and 32-bit numbers every tile.
func (p problem) suitsHopper() bool {
	for _, o := range []attention.Operand{p.q, p.k, p.v, p.out, p.dOut, p.dq, p.dk, p.dv} {
		if o.Buffer.DType.Size() != 2 || !o.Mappable() {
			return false
		}
	}
	tiles := p.Batch * p.Heads * max(p.keyTiles(), p.Queries/64+4)
	return p.Lo <= p.Hi && tiles <= math.MaxInt32/(2*keyWarps) && max(p.group(), p.keyTiles()) <= maxRelayTurns
}

// tilings lists the Hopper path's ways to run p.
func tilings(p problem, gpu arch.Arch) []tiling {
	if !gpu.WGMMA || attention.Draws(p.Score) || !p.suitsHopper() {
		return nil
	}
	heights := []int{64}
	if p.width()+p.valueWidth() == 2*panelCols && p.Score == nil && p.DBias == nil {
		heights = append(heights, 128)
	}
	var all []tiling
	for _, height := range heights {
		shifts := []int{0}
		if aligned := (p.Hi%height + height) % height; aligned != 0 && p.Sequences == nil {
			shifts = append(shifts, aligned)
		}
		for _, shift := range shifts {
			for heads := p.group(); heads > 0; heads-- {
				if p.group()%heads == 0 {
					all = append(all, tilingOf(p, grid{height, shift}, heads))
				}
			}
		}
	}
	return all
}

func bestTiling(p problem, gpu arch.Arch) (best tiling, ok bool) {
	least := math.Inf(1)
	for _, t := range tilings(p, gpu) {
		if c := t.cycles(p, gpu); c < least {
			best, least, ok = t, c, true
		}
	}
	return best, ok
}

// steps counts the query tiles that a key tile meets, as TileMap::hull does without sequences.
func (t tiling) steps(p problem, tile int) int {
	first, end := max(tile*keyTile-p.Hi, 0), min(min((tile+1)*keyTile, p.Keys)-p.Lo, p.Queries)
	if end <= first {
		return 0
	}
	return ceilDiv(end+t.shift, t.queryTile) - (first+t.shift)/t.queryTile
}

// cycles estimates the time of the busiest SM.
func (t tiling) cycles(p problem, gpu arch.Arch) float64 {
	const (
		flopsPerCycle = 4096
		perStep       = 700  // the softmax and the waits that the products do not hide
		perJob        = 3000 // filling the pipeline, and storing dK and dV
		perRelay      = 9000 // summing dK and dV across jobs
	)
	step := float64(2*keyTile*t.queryTile*(3*p.width()+2*p.valueWidth()))/flopsPerCycle + perStep
	fixed := float64(perJob)
	if t.jobHeads < p.group() {
		fixed += perRelay
	}
	var total, longest float64
	for tile := range p.keyTiles() {
		job := fixed + step*float64(t.jobHeads*t.steps(p, tile))
		total, longest = total+job, max(longest, job)
	}
	return max(longest, total/float64(p.keyTiles())*float64(ceilDiv(t.jobs(p), gpu.SMs)))
}

// pass is one launch of the main kernel, with the depth of each of its rings.
type pass struct {
	dK, dV            bool // dQ comes with dK
	swapping          bool // Q and dOut trade two buffers
	k, v, q, dOut, dS int
}

// passes computes dK and dV together if a thread's share of both fits 128 registers.
func (t tiling) passes(p problem, gpu arch.Arch) []pass {
	if p.width()+p.valueWidth() <= 256 {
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
	case t.queryTile == 64:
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
	return roundUp(2*elems+s.q*t.statsBytes()+jobsAndBarriers, 1024)
}

// statsBytes is the size of RowStats.
func (t tiling) statsBytes() int { return 2 * 4 * t.queryTile }
