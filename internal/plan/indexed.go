package plan

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
)

// Indexed pairs a table of shape [Outer, Size, Inner] with a selection from it
// of shape [Outer, Count, Inner]. Both fill their buffers, row-major, and may
// differ in floating-point type. An index outside [0, Size) fails the run with
// an IndexError, and touches no memory.
type Indexed struct {
	Outer, Size, Count, Inner int
	Table, Selection          *Buffer
	Indices                   *Buffer // Count elements of I64
}

// Gather copies the rows of Table that Indices names into Selection.
type Gather struct{ Indexed }

// Scatter adds each row of Selection to the row of Table that Indices names, summing in float32 at least.
type Scatter struct {
	Indexed
	// Adds keeps what Table holds, which is F32 or F64, and touches no other row. Otherwise Table starts from zero.
	Adds bool
	// Deterministic forbids atomics whose order changes the result.
	Deterministic bool
}

// Overwrite replaces the rows of Table that Indices names by those of Selection,
// and leaves the others. The indices are distinct; a row whose index is -1 is skipped.
type Overwrite struct{ Indexed }

// CheckDivisor names a Gather step whose IndexError stands for an integer division by zero.
const CheckDivisor = "check_divisor"

// IndexError reports an index outside its table, or a sequence that does not fit its tensor.
type IndexError struct {
	Step  *Step
	Index int64
	Size  int
	Row   int // the index's place among those of a CheckLabels, a Gather or a Scatter
}

// Fault returns the error that a kernel reports in two words. The first is not 0,
// and where the error has a Row it is that plus one. The second is the index.
func Fault(step *Step, words [2]int64) *IndexError {
	e := &IndexError{Step: step, Index: words[1]}
	switch w := step.Work.(type) {
	case *Gather:
		e.Size, e.Row = w.Size, int(words[0]-1)
	case *Scatter:
		e.Size, e.Row = w.Size, int(words[0]-1)
	case *Overwrite:
		e.Size = w.Size
	case *Chain:
		e.Size = w.Overwrites[0].Size
	case *CheckLabels:
		e.Size, e.Row = w.Size, int(words[0]-1)
	}
	return e
}

func (e *IndexError) Error() string {
	if e.Step.Name == CheckDivisor {
		return fmt.Sprintf("node %q: %v", e.Step.Sources, graph.ErrDivisionByZero)
	}
	switch e.Step.Work.(type) {
	case *Attention, *AttentionGrad:
		return fmt.Sprintf("node %q: the sequence length or offset %d is negative, out of order or past the last row", e.Step.Sources, e.Index)
	case *CheckLabels, *Gather, *Scatter:
		return fmt.Sprintf("node %q: row %d: index %d is outside [0, %d)", e.Step.Sources, e.Row, e.Index, e.Size)
	}
	return fmt.Sprintf("node %q: index %d is outside [0, %d)", e.Step.Sources, e.Index, e.Size)
}

func (x *Indexed) String() string {
	return fmt.Sprintf("table=b%d[%d,%d,%d] indices=b%d[%d] selection=b%d",
		x.Table.ID, x.Outer, x.Size, x.Inner, x.Indices.ID, x.Count, x.Selection.ID)
}

// Buffers implements Work.
func (g *Gather) Buffers() (reads, writes []*Buffer) {
	return []*Buffer{g.Table, g.Indices}, []*Buffer{g.Selection}
}

// Buffers implements Work.
func (s *Scatter) Buffers() (reads, writes []*Buffer) {
	if reads = []*Buffer{s.Selection, s.Indices}; s.Adds {
		reads = append(reads, s.Table)
	}
	return reads, []*Buffer{s.Table}
}

// Buffers implements Work.
func (o *Overwrite) Buffers() (reads, writes []*Buffer) {
	return []*Buffer{o.Selection, o.Indices}, []*Buffer{o.Table}
}

func (o *Overwrite) String() string { return "overwrite " + o.Indexed.String() }
func (g *Gather) String() string    { return "gather " + g.Indexed.String() }

func (s *Scatter) String() string {
	if s.Adds {
		return "scatter, adding to " + s.Indexed.String()
	}
	return "scatter " + s.Indexed.String()
}
