package cell

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Sizes that csrc/sm90/cell.cuh shares.
const (
	warps            = 8
	threads          = warps * arch.WarpSize
	mmaRows, mmaCols = 16, 8
	chunkBytes       = 4 * codegen.VectorBytes // of a row, along K
	sumBytes         = 4
	barrierBytes     = 16
	amaxBytes        = 1 << 10 // of static shared memory, up to where the dynamic part is aligned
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
		for i, stranded := range p.gpu.Cell.StrandedSMs {
			splitK := 1 << i
			across := (p.gpu.SMs - stranded) / splitK / codegen.CeilDiv(p.M, rows)
			if across <= 0 || splitK > p.gpu.MaxCluster {
				continue
			}
			// The narrowest tile that those allow, and a few wider ones. Each has as many units as its MMAs hold.
			cols := codegen.RoundUp(codegen.CeilDiv(p.epilogue.Cols, across)*p.parts(), mmaCols)
			for _, grain := range []int{mmaCols, 2 * mmaCols, 4 * mmaCols} {
				for rowGroups := 1; rowGroups*mmaRows <= rows; rowGroups *= 2 {
					for colGroups := 1; rowGroups*colGroups <= warps; colGroups *= 2 {
						if t := (tiling{rows, codegen.RoundUp(cols, grain) / p.parts(), splitK, rowGroups, colGroups}); p.fits(t) {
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
	return rows <= maxWarpRows && rows*cols <= maxWarpSums && p.chunks(t) <= maxWarpChunks*t.slices() && p.resident(t) > 0
}

// resident is the number of blocks that an SM holds. With two, the next step's is there before this one's ends.
func (p *problem) resident(t tiling) int {
	const reserved = 1 << 10 // for each block, by the system
	bytes := p.sharedBytes(t) + reserved
	if p.epilogue.Has(plan.AbsMax) {
		bytes += amaxBytes
	}
	return min((p.gpu.SharedBytes+reserved)/bytes, 2)
}

// cycles estimates how long t takes, less what is the same for all.
func (p *problem) cycles(t tiling) float64 {
	cost, rate := &p.gpu.Cell, p.gpu.Cell.LoadBytesPerCycle
	if p.resident(t) == 1 {
		rate = cost.LateBytesPerCycle
	}
	cycles := float64(min(t.rows, p.M)*p.chunks(t)*chunkBytes*t.colGroups)/cost.LoadBytesPerCycle + float64(p.weightBytes(t))/rate
	depth := float64(codegen.RoundUp(p.chunks(t), t.slices()) * chunkBytes / p.A.Buffer.DType.Size())
	multiplies := float64(t.rows*p.cols(t)) * depth
	if p.A.Buffer.DType == graph.F32 && !p.TF32 {
		const products = 6
		multiplies *= products
		cycles += float64(t.rows*t.colGroups+p.cols(t)*t.rowGroups) * depth / cost.SplitsPerCycle
	}
	if t.splitK > 1 {
		cycles += float64(p.tileBytes(t)) / cost.ExchangeBytesPerCycle
	}
	return cycles + multiplies/cost.MultipliesPerCycle + float64(t.slices()*p.tileBytes(t))/cost.SumBytesPerCycle + float64(p.blocks(t))*cost.BlockCycles
}
