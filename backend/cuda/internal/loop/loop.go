// Package loop runs a plan.Loop at memory speed. It picks one of three
// skeletons, for pointwise work, column sums and row reductions, and lays
// threads out so that the largest views are read and written in whole sectors.
package loop

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	warpSize     = 32
	blockThreads = 256
	sectorBytes  = 32 // the unit in which memory is read and written
	// flightBytes is what each thread should be loading at any time. An H100
	// needs about 20 KiB in flight on each multiprocessor to reach its bandwidth.
	flightBytes = 64
	// busyThreads on each multiprocessor are enough to hide that latency. Smaller
	// loops give each thread less to do instead.
	busyThreads = 1024
)

// Recipe gives the launches that run l, which are named after name, an identifier.
func Recipe(l *plan.Loop, name string, gpu kernel.GPU) (kernel.Recipe, error) {
	s := &emit.Sequence{GPU: gpu}
	Append(s, l, name)
	return s.Recipe()
}

// Append adds the launches that run l to those of a larger step.
func Append(s *emit.Sequence, l *plan.Loop, name string) {
	if l.Rows == 0 || l.Cols == 0 {
		s.Fail(fmt.Errorf("loop %s is empty: %d by %d", name, l.Rows, l.Cols))
		return
	}
	if slices.ContainsFunc(l.Instrs, func(in plan.Instr) bool { return in.Kind == plan.First || in.Kind == plan.Second }) {
		s.Fail(fmt.Errorf("loop %s uses a product's sums, but is no epilogue", name))
		return
	}
	reducesRows, sumsColumns := l.Reduces()
	if reducesRows {
		reduceRows(s, l, name)
		return
	}
	l, perRow := splitPerRow(l)
	switch {
	case sumsColumns:
		sumColumns(s, l, name)
	case len(l.Stores) > 0 || perRow == nil:
		pointwise(s, Flatten(l), name)
	}
	if perRow != nil {
		pointwise(s, Flatten(perRow), name)
	}
}

// add appends a launch of k on l's code, width columns at a time, as the struct Body.
func add(s *emit.Sequence, l *plan.Loop, width int, k emit.Kernel) {
	body, err := emit.New(l)
	if err != nil {
		s.Fail(fmt.Errorf("loop %s: %w", k.Name, err))
		return
	}
	k.Definitions, k.Params, k.Args = body.Struct("Body", width), body.Params(), body.Args()
	k.Statements += "(Body" + body.Init() + ");"
	if rest := l.Cols % width; rest > 0 { // only pointwise loops pick such a width
		k.Definitions += body.Struct("Single", 1)
		k.Statements += fmt.Sprintf("\n  leftover<%d>(Single%s);", rest, body.Init())
	}
	s.Add(k)
}
