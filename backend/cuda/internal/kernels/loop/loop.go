// Package loop runs a plan.Loop at memory speed. It picks one of five
// skeletons, for pointwise work, transpositions, column sums, work by channels and row reductions,
// and lays threads out so that the largest views are read and written in whole sectors.
package loop

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const blockThreads = 256

// busyThreads are enough to hide the latency of the card's memory.
func busyThreads(gpu arch.Arch) int { return gpu.Loop.BusyThreads * gpu.SMs }

// Append adds the launches that run l, which are named after name, an identifier.
func Append(s *codegen.Sequence, l *plan.Loop, name string) {
	if l.Rows == 0 || l.Cols == 0 {
		s.Fail(fmt.Errorf("loop %s is empty: %d by %d", name, l.Rows, l.Cols))
		return
	}
	if slices.ContainsFunc(l.Instrs, plan.Instr.IsAccumulator) {
		s.Fail(fmt.Errorf("loop %s uses a GEMM's accumulators, but is no epilogue", name))
		return
	}
	if p, ok := patched(l); ok {
		p.add(s, name)
		return
	}
	switch reducesRows, _ := l.Reduces(); {
	case reducesRows && l.Has(plan.ColumnMoments):
		reduce, rest := l.SplitReductions(l.Reductions(), s.Temp)
		Append(s, reduce, name+"_rows")
		l = rest
	case reducesRows:
		reduceRows(s, l, name)
		return
	}
	for _, part := range l.SplitPerRow() {
		switch {
		case hasChannels(part, s.GPU):
			byChannels(s, part, name)
		case part.Has(plan.ColumnSum):
			sumColumns(s, part, name)
		default:
			pointwise(s, part.Flatten(), name)
		}
	}
}

// gridSize is the size of the grid for some blocks' worth of work. See grid_stride in common/absmax.cuh.
func gridSize(l *plan.Loop, blocks, threads int, gpu arch.Arch) int {
	if !l.Has(plan.AbsMax) {
		return blocks
	}
	wanted := max(l.Rows*l.Cols/gpu.Loop.AmaxElements, busyThreads(gpu)/threads)
	return codegen.CeilDiv(blocks, codegen.CeilDiv(blocks, wanted))
}

// add appends a launch of k, which calls skeleton on l's code.
func add(s *codegen.Sequence, k codegen.Kernel, skeleton string, l *plan.Loop, shape codegen.Shape) {
	body, err := codegen.New(l)
	if err != nil {
		s.Fail(fmt.Errorf("loop %s: %w", k.Name, err))
		return
	}
	init := body.Bind(&k.Signature, 0)
	k.Definitions, k.Statements = body.Struct("Body", shape), codegen.Call(skeleton, "Body"+init)
	s.Add(k)
}
