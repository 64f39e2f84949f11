package gemm

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The cost model counts cycles of one SM. Its constants describe an H100 SXM.
const (
	cyclesPerMicro = 1600.0 // under the power limit
	flopsPerCycle  = 4096.0
	smBytes        = 56.0   // a cycle, from L2 into one SM
	l2BytesInAll   = 3400.0 // a cycle, from L2 into all of them
	dramBytes      = 1750.0 // a cycle
	launchCycles   = 4000.0
	clusterCycles  = 500.0
)

// ranked lists the candidates, fastest first.
func (p *problem) ranked() []config {
	micros, all := map[config]float64{}, p.candidates()
	for _, c := range all {
		micros[c] = p.micros(c)
	}
	slices.SortStableFunc(all, func(a, b config) int { return cmp.Compare(micros[a], micros[b]) })
	return all
}

func (p *problem) best() config { return p.ranked()[0] }

// micros estimates how long c takes.
func (p *problem) micros(c config) float64 {
	multiply := float64(p.steps(c)) * p.stepCycles(c)
	finish := float64(p.chunks(c)) * p.epilogue.chunkCycles(c)
	waves := float64(p.waves(c))
	cycles := waves * (multiply + finish)
	if c.schedule == takeTurns {
		cycles = multiply + finish + (waves-1)*max(multiply, (multiply+finish)/2)
	}
	cycles += launchCycles + clusterCycles*float64(c.cluster()-1)
	return cycles / cyclesPerMicro
}

func (p *problem) stepCycles(c config) float64 {
	multiply := float64(2*c.tileM*c.width*square) / flopsPerCycle
	fromL2 := float64(min(c.tileM, p.M)/c.clusterN+c.width/c.clusterM) * square * 2
	feed := max(float64(c.stageBytes())/smBytes, fromL2*float64(p.blocks(c))/l2BytesInAll)
	return max(multiply, feed) + 0.2*min(multiply, feed)
}

// chunkCycles is how long a warp takes over one chunk, of 32 elements a thread.
func (e *epilogue) chunkCycles(c config) float64 {
	issue := 32 * e.instructions()
	if c.schedule == together {
		issue *= 2 // two warps share each scheduler
	}
	return issue + 150*float64(count(e.loads, staged)+count(e.stores, staged))
}

// instructions estimates the issue slots that one element takes.
func (e *epilogue) instructions() float64 {
	n := 40 * float64(e.slowDraws())
	for _, in := range e.loop.Instrs {
		if in.Kind == plan.Apply {
			n += opCost(in.Op)
		}
	}
	for _, a := range slices.Concat(e.loads, e.stores) {
		n += [...]float64{direct: 8, staged: 1, vector: 1, scalar: 0, mask: 2}[a.route]
	}
	return n
}

func opCost(op graph.Op) float64 {
	switch op {
	case graph.Add, graph.Sub, graph.Mul, graph.Neg, graph.Abs:
		return 0.8
	}
	return 4
}

// registers estimates what a thread needs besides its sums.
func (e *epilogue) registers() int {
	return 24 + 16*count(e.loads, staged) + 24*count(e.loads, direct) + 4*count(e.loads, vector, mask) + 8*(len(e.stores)-1) + 24*e.slowDraws()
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

func (p *problem) libraryMicros() float64 {
	if _, plain := p.Plain(); plain {
		return 0
	}
	return 1e18
}
