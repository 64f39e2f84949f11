package backward

import (
	"errors"
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

const (
	keyWarps = 8
	// A tile has shortTile queries or, where the heads are narrow, twice as many.
	shortTile = 64
	// An ordered reduction counts its tickets in 16 bits.
	maxTickets = 1<<16 - 1
)

// tiling holds the Hopper path's choices. sm90/attention_grad_schedule.cuh explains them.
type tiling struct {
	grid
	jobHeads   int  // query heads whose dK and dV one job accumulates in registers
	run        int  // consecutive key tiles that start together
	section    int  // sets of jobHeads heads whose jobs all start before the next section's
	ascending  bool // a job starts at its first query tile
	headsInner bool // a job takes all its heads at one query tile before the next
	discard    bool // L2 drops the accumulators of dQ once they are collected
}

// name gives the choices from which the rest of t follows.
func (t tiling) name() string {
	return fmt.Sprintf("queries%d-shift%d-heads%d", t.queryTile, t.shift, t.jobHeads)
}

// tilingOf fills in the order of the work.
func tilingOf(p problem, gpu arch.Arch, g grid, jobHeads int) tiling {
	c := gpu.Attention
	t := tiling{grid: g, jobHeads: jobHeads, run: min(int(c.GradRunTiles), p.keyTiles()), section: p.Batch * p.Heads / jobHeads}
	// Where most jobs start at the last query, they stay in step only with the heads
	// innermost. In a window that would multiply the distance between neighbouring jobs.
	t.headsInner = -p.Lo >= p.Queries*3/4 && !p.mapped()
	t.ascending = t.headsInner && !p.Deterministic && t.jobs(p) <= gpu.SMs
	t.discard = p.Hi-p.Lo < int(c.GradDiscardBand)

	// Where L2 holds Q, dOut and dQ of many heads, a head's jobs start one after another, and so do not queue for the same dQ.
	bytes := jobHeads * p.Queries * (2*(p.width()+p.valueWidth()) + 4*p.width())
	if held := int(c.GradL2Share * float64(gpu.L2Bytes) / float64(bytes)); held >= int(c.GradMinSection) {
		t.run, t.section, t.discard = 1, min(held, t.section), true
	}
	return t
}

func (p problem) width() int { return codegen.RoundUp(p.Dim, attention.PanelCols) }

func (p problem) valueWidth() int { return codegen.RoundUp(p.ValueDim, attention.PanelCols) }

func (t tiling) jobs(p problem) int { return p.Batch * p.Heads / t.jobHeads * p.keyTiles() }

// checkHopper reports why the Hopper kernels cannot run p.
func (p problem) checkHopper(gpu arch.Arch) error {
	if err := attention.CheckWGMMA(&p.Attention, gpu, p.q, p.k, p.v, p.out, p.dOut, p.dq, p.dk, p.dv); err != nil {
		return err
	}
	const edgeTiles = 4 // bounds those that a shift and rounding add
	tiles := p.Batch * p.Heads * max(p.keyTiles(), p.Queries/shortTile+edgeTiles)
	switch elem := p.Q.Buffer.DType; {
	case elem.Size() != 2:
		return fmt.Errorf("the operands are in %v, not bf16 or f16", elem)
	case p.Lo > p.Hi:
		return errors.New("no query sees any key")
	case tiles > math.MaxInt32/(2*keyWarps):
		return errors.New("its tiles cannot be numbered in 32 bits")
	case max(p.group(), p.keyTiles()) > maxTickets:
		return fmt.Errorf("a gradient is reduced over more than %d tiles or heads", maxTickets)
	}
	return nil
}

// tilings lists the ways to run p, which has passed checkHopper.
func tilings(p problem, gpu arch.Arch) []tiling {
	heights := []int{shortTile}
	if p.width()+p.valueWidth() == 2*attention.PanelCols && p.Score == nil && p.DBias == nil {
		heights = append(heights, 2*shortTile)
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
					all = append(all, tilingOf(p, gpu, grid{height, shift}, heads))
				}
			}
		}
	}
	return all
}
