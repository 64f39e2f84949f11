package plan

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
)

// Collective combines In with the In of the other ranks in a group, into Out.
// Both fill their buffers and have one type. Every rank's plan has the same
// collectives in the same order. A device may run one beside the steps that
// follow it, up to the first that touches its memory.
type Collective struct {
	Op      graph.Op // of class graph.Collective, whose meaning it has
	Axes    []int    // the mesh axes on which the group's ranks differ
	Comm    graph.Comm
	In, Out *Buffer
}

// Buffers implements Work.
func (c *Collective) Buffers() (reads, writes []*Buffer) { return []*Buffer{c.In}, []*Buffer{c.Out} }

func (c *Collective) String() string {
	return fmt.Sprintf("b%d = %s of b%d", c.Out.ID, c.Terms(), c.In.ID)
}

// Terms is all that the ranks must agree on.
func (c *Collective) Terms() string {
	text := fmt.Sprintf("%s %v[%d] over %d ranks on mesh axes %v", c.Op, c.In.DType, c.In.Len, c.Comm.Ranks, c.Axes)
	switch {
	case c.Comm.Max:
		text += " by max"
	case c.Op == graph.Exchange:
		text += fmt.Sprint(" shifted by ", c.Comm.Shift)
	}
	return text
}
