package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// markFollowers sets each Cell's Follows. The steps' order and buffers must be final.
func markFollowers(steps []*plan.Step) {
	if !slices.ContainsFunc(steps, func(s *plan.Step) bool { _, isCell := s.Work.(*plan.Cell); return isCell }) {
		return
	}
	// after holds, for a buffer, the weights of the latest Cell that its last writer is or depends on.
	after, version := map[*plan.Buffer]weightsRead{}, map[*plan.Buffer]int{}
	for i, s := range steps {
		reads, writes := s.Work.Buffers()
		var latest weightsRead
		for _, b := range reads {
			if after[b].step > latest.step {
				latest = after[b]
			}
		}
		if cell, isCell := s.Work.(*plan.Cell); isCell {
			w := cell.GEMM.B.Buffer
			cell.Follows = slices.ContainsFunc(reads, func(b *plan.Buffer) bool { return after[b].buffer == w && after[b].step > version[w] })
			latest = weightsRead{w, i + 1}
		}
		for _, b := range writes {
			after[b], version[b] = latest, i+1
		}
	}
}

// weightsRead is a buffer of weights, and the number, from 1, of a step that reads it.
type weightsRead struct {
	buffer *plan.Buffer
	step   int
}
