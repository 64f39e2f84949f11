package skinny

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
)

const (
	fragmentCols, chunkDepth = 16, 32 // what a warp multiplies at a time
	maxTileCols, maxSplitK   = 128, 2 // larger clusters cannot use every SM
	minStages, maxStages     = 3, 16
	swizzleAlign             = 1024
	barrierBytes             = 1024 // at most, with the cells of the prologue's reductions
)

// config is a tiling.
type config struct {
	boxCols   int
	halves    int // the boxes of a unit
	tileUnits int
	splitK    int
	depth     int // the elements of K in a stage
}

func (c config) tileCols() int { return c.boxCols * c.halves * c.tileUnits }

// groups is the number of warps across a tile's columns, and slices that along K.
func (c config) groups() int { return c.tileCols() / fragmentCols }
func (c config) slices() int { return min(codegen.CeilPow2(warps/c.groups()+1)/2, c.depth/chunkDepth) }

func (c config) stageBytesB() int { return c.tileCols() * c.depth * elemBytes }

// folded says that one copy can bring several panels of a row, since none runs into the next row.
func (p *problem) folded() bool { return p.k%panel == 0 }

func (p *problem) holdsA() bool { return p.prologue != nil && p.prologue.held }

func (p *problem) steps(c config) int { return codegen.CeilDiv(p.k, c.splitK*c.depth) }

func (p *problem) units(c config) (n int) {
	for _, m := range p.members {
		n += m.units(c)
	}
	return n
}

func (p *problem) tiles(c config) int { return codegen.CeilDiv(p.units(c), c.tileUnits) }

// waves is the most tiles that a cluster takes, and clusters the fewest for which that holds.
func (p *problem) waves(c config) int    { return codegen.CeilDiv(p.tiles(c), p.gpu.SMs/c.splitK) }
func (p *problem) clusters(c config) int { return codegen.CeilDiv(p.tiles(c), p.waves(c)) }

func (p *problem) stageBytesA(c config) int {
	if p.holdsA() {
		return 0
	}
	return codegen.RoundUp(p.m*c.depth*elemBytes, swizzleAlign)
}

// ownRows is the most rows that a block of the cluster finishes. They go by pairs.
func (p *problem) ownRows(c config) int { return 2 * codegen.CeilDiv(p.m, 2*c.splitK) }

// fixedBytes is the shared memory outside the ring.
func (p *problem) fixedBytes(c config) int {
	const padding = 4
	bytes := barrierBytes + c.splitK*c.slices()*p.ownRows(c)*(c.tileCols()+padding)*4
	if p.holdsA() {
		bytes += p.m * (c.splitK*p.steps(c)*c.depth + packWidth) * elemBytes
	}
	return bytes
}

// sharedBytes lets a block share an SM with one of the next kernel's, but not with one of its own, which would leave
// another SM idle. In a decoder, kernels with a prologue alternate with those without. The latter ask for just over
// half an SM, so each SM gets one. The former ask for the rest, which is then all that they find free.
func (p *problem) sharedBytes() int {
	const reserved, grain = 1 << 10, 128 // for each block, by the system
	half := (p.gpu.SharedBytes - reserved) / 2
	if p.prologue != nil && !p.prologue.copies {
		return half - grain
	}
	return half + grain
}

func (p *problem) room(c config) int {
	return (p.sharedBytes() - p.fixedBytes(c)) / (c.stageBytesB() + p.stageBytesA(c))
}

func (p *problem) stages(c config) int { return min(p.room(c), p.waves(c)*p.steps(c), maxStages) }

// inFlight is the most stages that are on their way at once. Only a long stream gains by a limit.
func (p *problem) inFlight(c config) int {
	if p.waves(c) == 1 {
		return p.stages(c)
	}
	return codegen.CeilDiv(p.gpu.Skinny.InFlightBytes, c.stageBytesB())
}

// prefetches says that the weights are so small that all can wait in L2. Prefetching a stream would only slow it.
func (p *problem) prefetches(c config) bool {
	return p.tiles(c)*c.tileCols()*p.k*elemBytes <= p.gpu.Skinny.PrefetchedBytes
}

// width is the number of results that a thread finishes at a time.
func (p *problem) width(c config) int {
	results := min(p.ownRows(c), p.m) * c.tileCols()
	if p.dual {
		results /= 2
	}
	width := min(codegen.CeilPow2(codegen.CeilDiv(results, threads)), packWidth/codegen.CeilPow2(len(p.members)))
	for _, m := range p.members {
		width = codegen.Pow2Factor(m.N, width)
	}
	return width
}

func (p *problem) configs() (all []config) {
	for _, boxCols := range []int{panel, 32, 16, 8} {
		// A pair of columns lies in one box, or at the same place in two.
		if slices.ContainsFunc(p.members, func(m *member) bool { return m.swap%boxCols != 0 && boxCols%m.swap != 0 }) {
			continue
		}
		if slices.ContainsFunc(p.members, func(m *member) bool { return m.sequel != nil && (p.dual || m.sequel.of.Cols%boxCols != 0) }) {
			continue
		}
		c := config{boxCols: boxCols, halves: 1}
		if p.dual || slices.ContainsFunc(p.members, func(m *member) bool { return m.swap >= boxCols }) {
			c.halves = 2
		}
		for c.tileUnits = 1; c.tileCols() <= maxTileCols; c.tileUnits++ {
			if c.tileCols()%fragmentCols != 0 || !p.kMajor && boxCols < fragmentCols {
				continue
			}
			for c.splitK = 1; c.splitK <= min(maxSplitK, p.gpu.MaxCluster, p.gpu.SMs); c.splitK *= 2 {
				if c.depth = p.depth(c); p.room(c) >= min(minStages, p.waves(c)*p.steps(c)) && (c.splitK-1)*p.steps(c)*c.depth < p.k {
					all = append(all, c)
				}
			}
		}
	}
	return all
}

// depth is the largest that keeps a stage small, and wastes little on the end of a block's part of K.
func (p *problem) depth(c config) int {
	const mostWasted = 1.0 / 16
	if !p.folded() {
		return panel
	}
	depth, part := arch.MaxBoxRows, codegen.CeilDiv(p.k, c.splitK)
	if p.kMajor {
		depth *= 2
	}
	for depth > panel && (c.tileCols()*depth*elemBytes > p.gpu.Skinny.StageBytes || p.m*depth*elemBytes > p.gpu.Skinny.StageBytes/2 ||
		float64(codegen.RoundUp(part, depth)-part) > mostWasted*float64(part)) {
		depth /= 2
	}
	return depth
}

// cycles estimates how long c takes, less what is the same for all.
func (p *problem) cycles(c config) float64 {
	cost, waves := &p.gpu.Skinny, float64(p.waves(c))
	steps := waves * float64(p.steps(c))
	b, a := steps*float64(c.stageBytesB()), steps*float64(p.stageBytesA(c))
	memory := float64(p.units(c)*c.halves*c.boxCols) * float64(p.k*elemBytes) / cost.DRAMBytesPerCycle
	if !p.kMajor { // a row of a box is all that is read together
		memory *= 1 + cost.RowOverheadBytes/float64(c.boxCols*elemBytes)
	}
	copies := steps * float64(c.halves*c.tileUnits) * cost.CopyCycles
	ahead := float64(p.stages(c)*c.stageBytesB()) / b // the part that is there when the prior kernel ends
	cycles := (1-ahead)*max(memory, b/cost.SMBytesPerCycle, copies) + cost.ExposedFraction*(a+b+copies*cost.SMBytesPerCycle)/cost.SMBytesPerCycle
	cycles = max(cycles, (a+(1-ahead)*b)/cost.SMBytesPerCycle)
	if c.splitK > 1 {
		cycles += cost.SplitCycles * float64(c.splitK)
	}
	return cycles + waves*cost.TileCycles
}
