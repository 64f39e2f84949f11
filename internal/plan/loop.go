package plan

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
)

// Loop evaluates straight-line code at every point of a Rows × Cols grid. It is
// the form of all elementwise work, copies and reductions: a softmax is a loop
// with a RowMax and a RowSum, and a bias gradient is a store of a ColumnSum.
//
// In a loop with no reduction the split into rows means nothing, so either
// extent may be 1 or huge.
type Loop struct {
	Rows, Cols int
	Compute    graph.DType // F32, F64, I32 or I64; loads and stores convert
	Instrs     []Instr     // each refers only to earlier ones
	Stores     []Store
}

// Kind says where an instruction's value comes from.
type Kind uint8

const (
	Load         Kind = iota // the element of View.Buffer at View
	Const                    // Value
	Apply                    // the elementwise Op of Args
	Index                    // View's offset itself, as a number; View has no buffer
	Keep                     // philox's Keep for the element number that View gives, as 1 or 0
	Uniform                  // philox's Uniform for the element number that View gives
	RowSum                   // the sum of Args[0] over the row, at every column
	RowMax                   // the maximum of Args[0] over the row, NaN if any is
	Accumulator              // in an epilogue: the accumulator of the GEMM of A and B
	Accumulator2             // in an epilogue: that of a dual GEMM, with B2
)

// Instr computes one value at each point of the grid.
type Instr struct {
	Kind      Kind
	Op        graph.Op
	Args      []int // indices in Loop.Instrs
	Value     float64
	View      View
	Ordinal   int    // Keep, Uniform
	Threshold uint32 // Keep
	// Swap, for an Accumulator, exchanges each run of so many columns with its neighbour, which is
	// how a rotary embedding pairs them. It is 0, or its double divides N.
	Swap int
}

// StoreKind says how a store maps the grid to memory.
type StoreKind uint8

const (
	Each      StoreKind = iota // every point, at View.At(row, col)
	PerRow                     // a value that is the same along its row, once, at View.At(row, 0)
	ColumnSum                  // the sum over all rows, at View.At(0, col)
	// ColumnMoments stores the mean over all rows at View.At(0, col), and the biased variance at View.At(1, col). A large
	// mean does not cancel the variance. See Traits.ChannelsLast.
	ColumnMoments
	AbsMax // the largest magnitude on the whole grid, NaN if any is, once, as F32 at View.Offset
)

// Store writes an instruction's value, rounded to the buffer's type. A Bool is
// 1 for any value but 0, and integers are as graph.Convert gives them. E4M3 and E5M2 saturate, and E8M0
// rounds up, as package mem does.
type Store struct {
	Kind  StoreKind
	Value int
	View  View
}

// Fill is the loop that stores one instruction's value at every point of a view.
func Fill(rows, cols int, compute graph.DType, value Instr, to View) *Loop {
	return &Loop{Rows: rows, Cols: cols, Compute: compute, Instrs: []Instr{value}, Stores: []Store{{View: to}}}
}

// Buffers implements Work.
func (l *Loop) Buffers() (reads, writes []*Buffer) {
	for _, in := range l.Instrs {
		if in.Kind == Load {
			reads = append(reads, in.View.Buffer)
		}
	}
	for _, s := range l.Stores {
		writes = append(writes, s.View.Buffer)
	}
	return reads, writes
}

func (l *Loop) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "loop %dx%d %v", l.Rows, l.Cols, l.Compute)
	for i, in := range l.Instrs {
		fmt.Fprintf(&b, "\n    r%d = %v", i, in)
	}
	for _, s := range l.Stores {
		fmt.Fprintf(&b, "\n    %v = %sr%d", s.View, [...]string{"", "per row ", "column sum ", "column moments ", "abs max "}[s.Kind], s.Value)
	}
	return b.String()
}

func (in Instr) String() string {
	switch in.Kind {
	case Load, Index:
		return in.View.String()
	case Const:
		return fmt.Sprint(in.Value)
	case Keep:
		return fmt.Sprintf("keep #%d >=%d %v", in.Ordinal, in.Threshold, in.View)
	case Uniform:
		return fmt.Sprintf("uniform #%d %v", in.Ordinal, in.View)
	}
	text := [...]string{Apply: string(in.Op), RowSum: "row sum", RowMax: "row max", Accumulator: "accumulator", Accumulator2: "accumulator2"}[in.Kind]
	if in.Swap != 0 {
		text += fmt.Sprint(" swapped by ", in.Swap)
	}
	for _, a := range in.Args {
		text += fmt.Sprintf(" r%d", a)
	}
	return text
}
