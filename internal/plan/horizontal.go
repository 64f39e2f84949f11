package plan

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Horizontal is two or more loops that run as one step, in any order or at once:
// none touches a buffer that another writes.
type Horizontal struct{ Loops []*Loop }

// Buffers implements Work.
func (h *Horizontal) Buffers() (reads, writes []*Buffer) {
	for _, l := range h.Loops {
		r, w := l.Buffers()
		reads, writes = append(reads, r...), append(writes, w...)
	}
	return reads, writes
}

func (h *Horizontal) String() string {
	return "horizontal\n  " + lists.Join(h.Loops, "\n  ", (*Loop).String)
}

// Pointwise reports whether l reduces nothing, and stores every point.
func (l *Loop) Pointwise() bool {
	rows, _ := l.Reduces()
	return !rows && !slices.ContainsFunc(l.Stores, func(s Store) bool { return s.Kind != Each })
}
