package gemm

import (
	"cmp"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The cost model counts an SM's cycles. Its constants are fitted to an H100 SXM,
// and only their ratios matter.
const (
	flopsPerCycle = 4096.0 // in one SM
	dramBytes     = 1750.0 // a cycle
	saturatingSMs = 80.0   // with fewer at work, too few reads are in flight to reach that
	scatterFactor = 1.04
	// L2 serves this many bytes a cycle to all SMs together. Blocks outside clusters
	// get more, as if neighbours' reads of the same lines were merged.
	l2BytesAlone, l2BytesInClusters = 7200.0, 4750.0
	// In a burst of few steps, an operand that many blocks read costs half, as if it were multicast.
	burstSteps, manyReaders = 32, 16
	storeBytes              = 27.0 // a cycle, out of each SM when all store at once

	launchCycles  = 3200.0
	clusterCycles = 200.0 // for each block beyond the first
	tileCycles    = 300.0
	splitCycles   = 700.0

	libraryCycles     = 5400.0 // the least that a cuBLASLt kernel takes
	libraryEfficiency = 0.91
	// With few tiles it takes this long for each step along K, until splitting K pays.
	libraryStepCycles, librarySplitSteps = 100, 32
)

// ranked lists the candidates, fastest first.
func (p *problem) ranked() []config {
	cycles, all := map[config]float64{}, p.candidates()
	for _, c := range all {
		cycles[c] = p.cycles(c)
	}
	slices.SortStableFunc(all, func(a, b config) int { return cmp.Compare(cycles[a], cycles[b]) })
	return all
}

func (p *problem) best() config { return p.ranked()[0] }

// cycles estimates how long c takes.
func (p *problem) cycles(c config) float64 {
	multiply, finish := tileCycles+float64(p.steps(c))*p.stepCycles(c), p.finishCycles(c)
	waves := float64(p.waves(c))
	busy := waves * (multiply + finish)
	if c.schedule == takeTurns {
		busy = multiply + finish + (waves-1)*max(multiply, (multiply+finish)/2)
	}
	start := p.copyCycles() + launchCycles + clusterCycles*float64(c.cluster()-1)
	if c.splitK > 1 {
		start += splitCycles
	}
	memory := memoryCycles(p.operandBytes() + p.epilogue.bytes()*p.crowd)
	if p.scattersReads(c) {
		memory *= scatterFactor
	}
	return start + overlapped(busy, memory*max(1, saturatingSMs/(float64(p.blocks(c))*p.crowd)))
}

// memoryCycles is the time to move some bytes. A few are taken to be in L2, where the previous kernel left them.
func memoryCycles(bytes float64) float64 {
	if bytes <= l2Bytes/3 {
		return bytes / l2BytesAlone
	}
	return bytes / dramBytes
}

// overlapped is the time of two activities that mostly hide each other.
func overlapped(a, b float64) float64 { return max(a, b) + 0.04*min(a, b) }

func (p *problem) stepCycles(c config) float64 {
	multiply := float64(2*c.tileM*c.width*square) / flopsPerCycle // other types are as much faster as they are deeper
	multiply = max(multiply, p.promotionCycles(c))
	sharersA, sharersB, speed := c.clusterN, c.clusterM, l2BytesAlone
	switch {
	case p.waves(c)*p.steps(c) <= burstSteps:
		if ceilDiv(p.N, p.tileN(c)) >= manyReaders {
			sharersA = 2
		}
		if ceilDiv(p.M, c.tileM) >= manyReaders {
			sharersB = 2
		}
	case c.cluster() > 1:
		speed = l2BytesInClusters
	}
	fromL2 := float64((min(c.tileM, p.M)/sharersA+c.width/sharersB)*rowBytes*p.blocks(c)) * p.crowd
	return overlapped(multiply, fromL2/speed)
}

// finishCycles is how long the epilogue of one tile takes.
func (p *problem) finishCycles(c config) float64 {
	if c.turned {
		return p.turnedFinishCycles(c)
	}
	const chunkLatency = 120
	sharers := 1.0 // warps that compete for each scheduler
	if c.schedule == together {
		sharers = 2
	}
	chunks := p.chunks(c)
	issue := float64(chunks) * (32*p.epilogue.instructions()*sharers + chunkLatency)
	waiting := count(p.epilogue.stores, staged)*chunks - c.storeSlots - c.heldStores
	return max(issue, float64(waiting*4*chunkBytes)*sharers/storeBytes)
}

// operandBytes is the size of A, B and B2.
func (p *problem) operandBytes() float64 {
	bytes := func(o operand) float64 {
		return float64(p.A.Buffer.DType.Size()*o.Sizes[0]) * float64(o.Sizes[1]) * float64(o.Sizes[2])
	}
	return bytes(p.a) + bytes(p.b[0])*float64(len(p.b))*p.crowd
}

// bytes is the size of the matrices that the epilogue reads and writes.
func (e *epilogue) bytes() float64 {
	total := 0.0
	for _, a := range on(slices.Concat(e.loads, e.stores), direct, staged) {
		total += float64(a.view.Buffer.DType.Size()) * min(float64(a.view.Buffer.Len), float64(e.loop.Rows)*float64(e.loop.Cols))
	}
	return total
}

// instructions estimates the issue slots that one element takes.
func (e *epilogue) instructions() float64 {
	n := float64(40*e.slowDraws() + 20*count(e.loads, direct)) // a direct load is waited for
	n += float64(len(codegen.Peaks(e.loop)))
	same := uniform(e.loop)
	for i, in := range e.loop.Instrs {
		if in.Kind == plan.Apply && !same[i] {
			n += opCost(in.Op)
		}
	}
	for _, a := range slices.Concat(e.loads, e.stores) {
		n += [...]float64{direct: 4, staged: 1, vector: 1, column: 0, scalar: 0, mask: 2, swapped: 0.5}[a.route]
	}
	return n
}

func opCost(op graph.Op) float64 {
	switch op {
	case graph.Add, graph.Sub, graph.Mul, graph.Neg, graph.Abs:
		return 0.8
	case graph.FiniteAbs:
		return 2
	}
	return 4
}

// registers estimates what a thread needs besides its sums.
func (e *epilogue) registers() int {
	return 24 + 16*count(e.loads, staged) + 40*count(e.loads, direct) + 4*count(e.loads, vector, mask, swapped) +
		2*count(e.loads, column) + 8*(len(e.stores)-1) + 72*e.slowDraws()
}

// slowDraws counts the random instructions that draw a Philox block for each pair, or more.
func (e *epilogue) slowDraws() int {
	n := -count(e.loads, mask)
	for _, in := range e.loop.Instrs {
		if in.Kind == plan.Keep || in.Kind == plan.Uniform {
			n++
		}
	}
	return n
}

// libraryCycles estimates cuBLASLt, and the loop after it if p is not plain. The
// library has kernels for more shapes, and is taken to fill the card with any.
func (p *problem) libraryCycles() float64 {
	if p.A.Buffer.DType.IsFP8() { // it is never given those
		return math.Inf(1)
	}
	elements := float64(p.Batch) * float64(p.M) * float64(p.N) * float64(len(p.b))
	size, efficiency, extra := float64(p.A.Buffer.DType.Size()), libraryEfficiency, 0.0
	if inTF32(p.GEMM) {
		efficiency, extra = p.libraryTF32()
	}
	multiply := size * elements * float64(p.K) / (flopsPerCycle * efficiency * float64(p.gpu.SMs))
	multiply = max(multiply, float64(libraryStepCycles*min(ceilDiv(p.K, p.depth), librarySplitSteps)))
	product := libraryCycles + extra + overlapped(multiply, memoryCycles(p.operandBytes()+size*elements))
	if _, plain := p.Plain(); plain {
		return product
	}
	return product + float64(len(p.b)-1)*libraryCycles + launchCycles + memoryCycles(size*elements+p.epilogue.bytes())
}
