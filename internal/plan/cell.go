package plan

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Cell is one step of a recurrence: a small GEMM of the state by weights that every step shares, and the pointwise
// loops that follow it. Those may combine equal parts of its columns, such as an LSTM's gates.
// A load reads only what earlier parts have stored, or nothing of that.
//
// It means its Parts, run in order.
type Cell struct {
	GEMM  *GEMM
	Loops []*Loop
	// Private lists the buffers that only hand a value from one part to another. They need not be written.
	Private []*Buffer
	// Follows says that the step depends on an earlier Cell of the same weights, and that nothing writes those between the two.
	Follows bool
}

// Parts lists the work that c stands for.
func (c *Cell) Parts() []Work {
	return append([]Work{c.GEMM}, lists.Map(c.Loops, func(l *Loop) Work { return l })...)
}

// Buffers implements Work. What one part hands to another does not count as read.
func (c *Cell) Buffers() (reads, writes []*Buffer) {
	reads, writes = c.GEMM.Buffers()
	stores := slices.Clip(c.GEMM.Epilogue.Stores)
	for _, l := range c.Loops {
		for _, in := range l.Instrs {
			if in.Kind == Load && !slices.ContainsFunc(stores, func(s Store) bool { return s.View.Overlaps(in.View) }) {
				reads = append(reads, in.View.Buffer)
			}
		}
		_, written := l.Buffers()
		writes, stores = append(writes, written...), append(stores, l.Stores...)
	}
	return reads, writes
}

func (c *Cell) String() string { return "cell\n  " + lists.Join(c.Parts(), "\n  ", Work.String) }
