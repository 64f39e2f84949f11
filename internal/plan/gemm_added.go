package plan

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Added reports whether g only adds its accumulators to a matrix of their own type, as a running
// sum needs, and where it stores the result. The addend is laid out as that is, and may be it.
func (g *GEMM) Added() (addend View, out Matrix, ok bool) {
	e := &g.Epilogue
	if len(e.Instrs) != 3 || len(e.Stores) != 1 || e.Stores[0].Value != 2 || e.Instrs[2].Op != graph.Add || e.Instrs[2].Args[0] == e.Instrs[2].Args[1] {
		return View{}, Matrix{}, false
	}
	load, accumulator := e.Instrs[0], e.Instrs[1]
	if load.Kind != Load {
		load, accumulator = accumulator, load
	}
	plain := *g
	plain.Epilogue.Instrs = []Instr{accumulator}
	out, ok = plain.Plain()
	addend, to := load.View, e.Stores[0].View
	return addend, out, ok && load.Kind == Load && accumulator.Kind == Accumulator && addend.Buffer.DType == e.Compute &&
		to.Buffer.DType == e.Compute && slices.Equal(addend.Rows, to.Rows) && slices.Equal(addend.Cols, to.Cols)
}
