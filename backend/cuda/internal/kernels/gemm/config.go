package gemm

import "fmt"

// schedule says how a block's warpgroups divide the work.
type schedule uint8

const (
	alone     schedule = iota // one warpgroup
	together                  // two share each tile, half its rows each
	takeTurns                 // two have a tile each, and one finishes while the other multiplies
)

// config is one way to run a product.
type config struct {
	schedule           schedule
	tileM, width       int // width counts the columns of both products in a dual GEMM
	clusterM, clusterN int // blocks that share B, and blocks that share A
	splitK             int // blocks that sum parts of K for one tile
	strip              int // clusters' rows of tiles that are swept across N together
	stages             int
	storeSlots         int  // chunks of shared memory that a warp stores through
	heldStores         int  // chunks that wait in registers until the next tile has started
	slice              int  // columns of an FP8 tile that are promoted at once, or 0: see csrc/sm90/gemm_promote.cuh
	scaled             bool // MXFP8
	turned             bool // TF32: warpgroups divide a tile's columns, not its rows
}

func (c config) String() string {
	return fmt.Sprintf("%dx%d-%s-cluster%dx%dx%d-stages%d", c.tileM, c.width,
		[...]string{"alone", "together", "turns"}[c.schedule], c.clusterM, c.clusterN, c.splitK, c.stages)
}

// tiles lists the shapes worth trying.
var tiles = []config{
	{schedule: together, tileM: 128, width: 256},
	{schedule: together, tileM: 256, width: 128},
	{schedule: together, tileM: 128, width: 192},
	{schedule: together, tileM: 128, width: 128},
	{schedule: together, tileM: 128, width: 64},
	{schedule: takeTurns, tileM: 128, width: 192},
	{schedule: takeTurns, tileM: 128, width: 128},
	{schedule: takeTurns, tileM: 64, width: 256},
	{schedule: takeTurns, tileM: 64, width: 128},
	{schedule: alone, tileM: 64, width: 256},
	{schedule: alone, tileM: 64, width: 192},
	{schedule: alone, tileM: 64, width: 128},
	{schedule: alone, tileM: 64, width: 64},
}

// clusters lists the ways for blocks to work together. Persistent clusters hold
// two blocks at most, since larger ones leave some SMs unused.
var clusters = []config{
	{clusterM: 1, clusterN: 1, splitK: 1},
	{clusterM: 2, clusterN: 1, splitK: 1},
	{clusterM: 1, clusterN: 2, splitK: 1},
	{clusterM: 1, clusterN: 1, splitK: 2},
	{clusterM: 1, clusterN: 1, splitK: 4},
}

const (
	barrierBytes = 1024
	maxStages    = 8
	// stripBytes is how much of A stays in L2 while B streams past. Each half of
	// the cache keeps its own copy, so only about 25 MB of distinct data fit.
	stripBytes = 16 << 20
	// streamBytes is how much of a streamed B a block has on its way. With more, memory runs slower.
	streamBytes = 96 << 10
)

func (c config) consumers() int {
	if c.schedule == alone {
		return 1
	}
	return 2
}

// sums is the number of accumulators in a thread.
func (c config) sums() int {
	if c.schedule == together {
		return c.tileM * c.width / 256
	}
	return c.tileM * c.width / 128
}

// movesRegisters reports whether consumers need more than an even share of the
// registers. The producer is then a whole warpgroup, which can give its own up.
func (c config) movesRegisters() bool {
	return c.consumers() == 2 && c.sums()+c.slice/2 > 64
}

func (c config) threads() int {
	if c.movesRegisters() || c.scaled {
		return 128*c.consumers() + 128
	}
	return 128*c.consumers() + 32
}

func (c config) cluster() int      { return c.clusterM * c.clusterN * c.splitK }
func (c config) stageSquares() int { return (c.tileM + c.width) / square }
func (c config) stageBytes() int   { return (c.tileM + c.width) * rowBytes }

func (p *problem) tileN(c config) int { return c.width / len(p.b) }
func (p *problem) steps(c config) int { return ceilDiv(p.K, p.depth*c.splitK) }

// chunks is the number of chunks of a tile that one warp finishes.
func (p *problem) chunks(c config) int { return c.sums() / 32 / len(p.b) }

// units counts the clusters' worth of tiles.
func (p *problem) units(c config) int {
	return p.Batch * ceilDiv(p.M, c.tileM*c.clusterM) * ceilDiv(p.N, p.tileN(c)*c.clusterN)
}

// waves is the most tiles that one block computes.
func (p *problem) waves(c config) int { return ceilDiv(p.units(c), p.gpu.SMs/c.cluster()) }

func (p *problem) blocks(c config) int { return min(p.units(c), p.gpu.SMs/c.cluster()) * c.cluster() }

func (p *problem) sharedBytes(c config) int {
	partialSums := c.tileM * c.width * 4 / c.splitK * (c.splitK - 1)
	return c.stages*c.stageBytes() + partialSums + c.scaleBytes() + c.turnBytes() + 4*c.consumers()*c.storeSlots*chunkBytes + barrierBytes
}

// candidates lists the configurations that can run p without spilling.
func (p *problem) candidates() []config {
	var all []config
	for _, c := range p.shapes() {
		if fitted, ok := p.fit(c); ok {
			all = append(all, fitted)
		}
	}
	return all
}

// shapes is every tile that suits p's promotion, in every cluster.
func (p *problem) shapes() []config {
	var all []config
	for _, c := range p.tiles() {
		for _, cluster := range clusters {
			c.clusterM, c.clusterN, c.splitK = cluster.clusterM, cluster.clusterN, cluster.splitK
			all = append(all, c)
		}
	}
	return all
}

// holdsEpilogue reports whether c's tile has what the epilogue needs: whole
// chunks, both columns of a swap, spare registers, and room in the ring.
func (p *problem) holdsEpilogue(c config) bool {
	squares, registers := p.chunkSquares(c), p.epilogue.registers()
	if c.turned {
		registers = p.epilogue.turnedRegisters()
	}
	return c.width%(max(square, 2*p.Swap())*len(p.b)) == 0 && c.sums()+registers <= c.registerLimit() &&
		c.sums()+p.promotionRegisters(c) <= c.registerLimit() &&
		squares <= c.stageSquares() && (squares == 0 || c.schedule != takeTurns)
}

// fillsCluster reports whether p has work for every block of c's clusters.
func (p *problem) fillsCluster(c config) bool {
	if c.cluster() > p.gpu.SMs || c.clusterM > ceilDiv(p.M, c.tileM) || c.clusterN > ceilDiv(p.N, p.tileN(c)) {
		return false
	}
	// Split-K is for single products with too few tiles to fill the card.
	// Clusters of four cannot reach every SM, so they get half the card at most.
	return c.splitK == 1 || len(p.b) == 1 && p.splitsFreely() && !c.turned && c.schedule != takeTurns && c.width <= 128 && c.tileM <= 128 &&
		p.units(c) <= max(1, 2*p.gpu.SMs/(c.splitK*c.splitK)) && p.K >= 2*p.depth*c.splitK
}

func (c config) registerLimit() int {
	if c.consumers() == 2 && !c.movesRegisters() {
		return 168
	}
	if c.scaled {
		return 216
	}
	if c.turned {
		return 232
	}
	return 240
}

// ringSteps is the number of stages that a tile takes, the epilogue's loads included.
func (p *problem) ringSteps(c config) int {
	if p.chunkSquares(c) == 0 {
		return p.steps(c)
	}
	return p.steps(c) + ceilDiv(p.chunks(c), c.stageSquares()/p.chunkSquares(c))
}

// chunkSquares is how much of a stage the epilogue's loads take for one chunk.
func (p *problem) chunkSquares(c config) int { return c.consumers() * count(p.epilogue.loads, staged) }

// spreadsChores reports whether the epilogue's chores run between the first steps
// of a tile. Otherwise they run before it, in time that would be spent waiting.
// So they do with dropout, whose draws cost more between steps than before them.
func (p *problem) spreadsChores(c config) bool {
	return c.schedule != takeTurns && p.waves(c) > 1 && count(p.epilogue.loads, mask) == 0 && (p.promote == 0 || p.promote >= p.depth)
}

// streamsB reports whether B is read just once, and is too large for L2.
func (p *problem) streamsB(c config) bool {
	return p.M <= c.tileM*c.clusterM && float64(p.rightBytes())*p.crowd > l2Bytes
}

// onlyStreams reports whether reading B is also nearly all the work, as in decoding.
func (p *problem) onlyStreams(c config) bool { return p.streamsB(c) && p.M <= square }

// scattersReads reports whether a step of such a stream takes one line from each
// of so many rows that memory serves them more slowly.
func (p *problem) scattersReads(c config) bool {
	return p.onlyStreams(c) && p.b[0].kMajor && c.width > 2*square
}

// fit completes a shape, if it suits p, by dividing shared memory.
// Four stages come first, since with fewer the tensor
// cores wait for L2; then the epilogue's slots; then further stages.
func (p *problem) fit(c config) (config, bool) {
	if !p.holdsEpilogue(c) || !p.fillsCluster(c) {
		return c, false
	}
	rows := ceilDiv(p.M, c.tileM*c.clusterM)
	c.strip = ceilDiv(rows, ceilDiv(rows, max(8, min(16, stripBytes/(c.tileM*p.K*p.A.Buffer.DType.Size())))/c.clusterM))

	stores := count(p.epilogue.stores, staged) * p.chunks(c)
	useful := min(maxStages, p.ringSteps(c)*p.waves(c))
	if p.onlyStreams(c) {
		useful = min(useful, streamBytes/(c.width*rowBytes))
	}
	c.stages, c.storeSlots = min(2, useful), min(1, stores)
	grow := func(n *int, limit int) {
		for *n < limit {
			if *n++; p.sharedBytes(c) > p.gpu.SharedBytes {
				*n--
				return
			}
		}
	}
	grow(&c.stages, min(4, useful))
	grow(&c.storeSlots, min(2, stores))
	grow(&c.stages, min(5, useful))
	grow(&c.storeSlots, min(4, stores))
	grow(&c.stages, useful)
	if p.spreadsChores(c) && stores > 0 {
		const storeRegisters = 16
		spare := c.registerLimit() - c.sums() - p.epilogue.registers()
		c.heldStores = min(stores-c.storeSlots, 4, spare/storeRegisters, p.steps(c)/2)
	}
	return c, p.sharedBytes(c) <= p.gpu.SharedBytes
}
