package cell

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
)

// Sizes that csrc/sm90/cell.cuh shares.
const (
	warps            = 8
	threads          = warps * arch.WarpSize
	mmaRows, mmaCols = 16, 8
	chunkBytes       = 4 * codegen.VectorBytes // of a row, along K
	sumBytes         = 4
	barrierBytes     = 16
)

// A warp's tile leaves it the registers for its operands.
const maxWarpRows, maxWarpSums, maxWarpChunks = 32, 48 * arch.WarpSize, 32

// tiling gives each cluster some rows, and some units of every part.
type tiling struct {
	rows, units          int
	splitK               int // the blocks of a cluster
	rowGroups, colGroups int // of a block's warps. The rest of those split K further.
}

func (t tiling) slices() int { return warps / t.rowGroups / t.colGroups }

func (p *problem) parts() int { return len(p.epilogue.sums) }

func (p *problem) cols(t tiling) int { return codegen.RoundUp(p.parts()*t.units, mmaCols*t.colGroups) }

func (p *problem) blocks(t tiling) int {
	return codegen.CeilDiv(p.M, t.rows) * codegen.CeilDiv(p.epilogue.Cols, t.units) * t.splitK
}

// chunks is the number of those in a block's part of K.
func (p *problem) chunks(t tiling) int {
	return codegen.CeilDiv(p.K*p.A.Buffer.DType.Size(), chunkBytes*t.splitK)
}

func (p *problem) weightBytes(t tiling) int { return p.chunks(t) * p.cols(t) * chunkBytes }

// tileBytes is the size of one set of a tile's sums.
func (p *problem) tileBytes(t tiling) int { return t.rows * (p.cols(t) | mmaCols) * sumBytes }

func (p *problem) sharedBytes(t tiling) int {
	bytes := max(p.weightBytes(t), t.slices()*p.tileBytes(t)) + barrierBytes
	if t.splitK > 1 {
		bytes += p.tileBytes(t)
	}
	return bytes
}

// width is the number of units that a thread finishes at a time.
func (p *problem) width(t tiling) int {
	const widest = 2
	if min(t.rows/t.splitK, p.M)*t.units <= threads {
		return 1
	}
	return codegen.Pow2Factor(t.units|p.epilogue.Cols, widest)
}

// bestTiling returns the fastest of those that have an SM for each block.
func (p *problem) bestTiling() (best tiling, found bool) {
	least := math.Inf(1)
	p.eachTiling(func(t tiling) {
		if cycles := p.cycles(t); cycles < least {
			best, least, found = t, cycles, true
		}
	})
	return best, found
}

func (p *problem) eachTiling(visit func(tiling)) {
	for rows := mmaRows; rows < 2*max(p.M, mmaRows) && rows <= warps*mmaRows; rows *= 2 {
		for splitK := 1; splitK <= min(p.gpu.MaxCluster, 4); splitK *= 2 {
			// Clusters of four do not reach every SM.
			across := (p.gpu.SMs - splitK/4*12) / splitK / codegen.CeilDiv(p.M, rows)
			if across == 0 {
				continue
			}
			// The fewest units that allows, and then the most that fill the same MMAs, and as many again.
			fewest := codegen.CeilDiv(p.epilogue.Cols, across)
			cols := codegen.RoundUp(fewest*p.parts(), mmaCols)
			for _, units := range []int{cols / p.parts(), codegen.RoundUp(cols+1, 2*mmaCols) / p.parts(), codegen.RoundUp(cols+1, 4*mmaCols) / p.parts()} {
				for rowGroups := 1; rowGroups*mmaRows <= rows; rowGroups *= 2 {
					for colGroups := 1; rowGroups*colGroups <= warps; colGroups *= 2 {
						if t := (tiling{rows, units, splitK, rowGroups, colGroups}); p.fits(t) {
							visit(t)
						}
					}
				}
			}
		}
	}
}

func (p *problem) fits(t tiling) bool {
	rows, cols := t.rows/t.rowGroups, p.cols(t)/t.colGroups
	return rows <= maxWarpRows && rows*cols <= maxWarpSums && p.chunks(t) <= maxWarpChunks*t.slices() && p.sharedBytes(t) <= p.gpu.SharedBytes
}

// cycles estimates how long t takes, less what is the same for all.
func (p *problem) cycles(t tiling) float64 {
	const bytesPerCycle, sharedPerCycle, splitCycles, hidden = 40.0, 128.0, 700.0, 0.6
	chunks := codegen.RoundUp(p.chunks(t), t.slices())
	a, b := float64(min(t.rows, p.M)*p.chunks(t)*chunkBytes), float64(p.weightBytes(t))
	multiplies := float64(t.rows*p.cols(t)*chunks*chunkBytes/p.A.Buffer.DType.Size()) / (p.gpu.FlopsPerCycle * 0.3)
	if p.A.Buffer.DType == graph.F32 && !p.TF32 {
		multiplies = 6*multiplies + (a*float64(t.colGroups)+b*float64(t.rowGroups))/4*6.5/128
	}
	cycles := a/bytesPerCycle + multiplies + (a*float64(t.colGroups-1)+b*float64(t.rowGroups)+float64(2*t.slices()*p.tileBytes(t)))/sharedPerCycle
	if 2*(p.sharedBytes(t)+1024) <= p.gpu.SharedBytes+1024 {
		b *= 1 - hidden
	}
	if t.splitK > 1 {
		cycles += splitCycles
	}
	return cycles + b/bytesPerCycle + float64(300*codegen.CeilDiv(min(t.rows/t.splitK, p.M)*t.units/p.width(t), threads))
}
