package gemm

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
)

// Estimates of a consumer thread's registers, which keep configurations that would spill out of the
// candidates. They describe the compiler's work, not the card's, and the compile tests check them.
const (
	epilogueBase    = 24
	chunkRegisters  = 16 // a thread's part of a chunk of 16-bit elements, which it has loaded or holds for a store
	directRegisters = 40 // a load that is in flight for a whole chunk
	sharedRegisters = 4  // a row vector, a mask or a swap, which take a shuffle
	columnRegisters = 2  // a column vector, for a thread's two rows
	storeRegisters  = 8  // each store after the first
	philoxRegisters = 72 // the draws of a whole chunk

	promotionBase = 20

	transposedBase      = 32
	transposedPhilox    = 8  // for each of the first two draws, since later ones reuse them
	transposedLoadLimit = 48 // that a thread may fill with loads before it waits for one
)

// movesRegisters reports whether consumers need more than an even share of the
// registers. The producer is then a whole warpgroup, which can give its own up.
func (c config) movesRegisters() bool {
	const evenAccumulators = 64
	return c.consumers() == 2 && (c.roomy || c.accumulators()+c.slice/2 > evenAccumulators)
}

// producerRegisters is what a producer keeps when it gives registers up.
func (c config) producerRegisters() int {
	switch {
	case c.scaled: // its spare warps fetch the scales
		return 72
	case c.transposed, c.sums:
		return 40
	}
	return 24
}

// consumerRegisters is the most that a consumer thread has. Registers are allotted to whole warpgroups, in eights.
func (c config) consumerRegisters() int {
	const even = arch.RegistersPerSM / (3 * arch.WarpgroupThreads) &^ 7
	if c.consumers() == 2 && !c.movesRegisters() {
		return even
	}
	return (3*even - c.producerRegisters()) / 2
}

// epilogueRegisters is what a thread needs beside its accumulators while it finishes a tile.
func (p *problem) epilogueRegisters(c config) int {
	e := p.epilogue
	if c.transposed {
		return transposedBase + e.packsAtOnce()*e.packRegisters() + e.width*(1+len(e.stores)) + transposedPhilox*min(e.slowDraws, 2)
	}
	if p.sumsByThread(c) {
		return e.registers() + chunkRegisters*c.width/boxRows*e.columnSums()
	}
	return e.registers() + (chunkRegisters+2*c.width/boxRows)*e.columnSums()
}

// sumsByThread reports whether each thread has room for the sums of all its columns, which spares a chunk its shuffles.
func (p *problem) sumsByThread(c config) bool {
	const most = 64
	c.roomy = true
	n := chunkRegisters * c.width / boxRows * p.epilogue.columnSums()
	return n > 0 && n <= most && c.accumulators()+p.epilogue.registers()+n <= c.consumerRegisters()
}

// registers leaves the column sums out.
func (e *epilogue) registers() int {
	return epilogueBase + chunkRegisters*count(e.loads, staged) + directRegisters*count(e.loads, direct) +
		sharedRegisters*count(e.loads, vector, mask, swapped) + columnRegisters*count(e.loads, column) +
		storeRegisters*(len(e.stores)-1) + philoxRegisters*e.slowDraws
}

// promotionRegisters is what it needs beside them while it promotes:
// a partial accumulator, its scales, and what it has fetched for the epilogue.
func (p *problem) promotionRegisters(c config) int {
	if c.slice == 0 {
		return 0
	}
	part, loads := c.slice/2, p.epilogue.loads
	if c.scaled {
		part += c.slice/4 + 2
	}
	return promotionBase + part + p.chunks(c)*(count(loads, mask)+2*count(loads, vector)) + columnRegisters*count(loads, column)
}

// packRegisters is what the loads of one pack take in the TF32 epilogue.
func (e *epilogue) packRegisters() int {
	n := 0
	for _, a := range on(e.loads, direct) {
		if a.view.Cols.Fixed() {
			n++
		} else {
			n += e.width * codegen.CeilDiv(a.view.Buffer.DType.Size(), 4)
		}
	}
	return n
}

// packsAtOnce is the number of such packs whose loads are in flight together.
func (e *epilogue) packsAtOnce() int {
	n := 4
	for n > 1 && n*e.packRegisters() > transposedLoadLimit {
		n /= 2
	}
	return n
}
