package plan

import (
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Horizontal is two or more loops that run as one step, in any order or at once:
// none touches an element that another writes.
type Horizontal struct{ Loops []*Loop }

// Buffers implements Work.
func (h *Horizontal) Buffers() (reads, writes []*Buffer) { return buffersOf(h.Loops) }

func (h *Horizontal) String() string {
	return "horizontal\n  " + lists.Join(h.Loops, "\n  ", (*Loop).String)
}
