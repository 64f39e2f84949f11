package cuda

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/staging"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A run is decided once its indices are checked, which in training is at the loss. If the host has its
// outputs by then it goes on, and queues the solver's step while the card runs the backward pass.

const (
	// lastSegment is the decisive one if the host waits for the whole run, or for none of it.
	lastSegment = -1
	// fewestLeft is how many steps must follow the decisive one to repay the launch of another graph.
	fewestLeft = 8
)

// decisive returns the last step that the host must wait for before it knows how a run ends. The result
// is nil if there is none, or too little work after it. A rank of a mesh waits for all its work.
func (e *executable) decisive(steps []*plan.Step) *plan.Step {
	last, streams := -1, e.transfers.streamsOut
	checked := map[check]bool{}
	for i, step := range steps {
		if slices.Contains(e.checked, step) {
			c := checkOf(step)
			if !checked[c] {
				last, checked[c] = i, true
			}
		}
		_, writes := step.Work.Buffers()
		if !streams && slices.ContainsFunc(writes, onHost) {
			last = i
		}
	}
	if last < 0 || len(steps)-1-last < fewestLeft || e.peers != nil {
		return nil
	}
	return steps[last]
}

func onHost(b *plan.Buffer) bool {
	return (b.Class == plan.Output || b.Class == plan.InOut) && !b.Resident
}

// streamsOut reports whether some outputs travel on their own. The host then waits for the whole run.
func (l *allocation) streamsOut() bool {
	for b := range l.streamed {
		if onHost(b) {
			return true
		}
	}
	return false
}

// check is what a step finds out about its indices. Steps with equal checks fail together, as a lookup and its gradient do.
type check struct {
	indices   *plan.Buffer
	sequences plan.Sequences
	bounds    [2]int
	step      *plan.Step // for a check that is like no other
}

func checkOf(step *plan.Step) check {
	lookup := func(x plan.Indexed) check { return check{indices: x.Indices, bounds: [2]int{x.Size}} }
	attention := func(a *plan.Attention) check {
		return check{sequences: *a.Sequences, bounds: [2]int{a.Queries, a.Keys}}
	}
	var c check
	switch w := step.Work.(type) {
	case *plan.Gather:
		c = lookup(w.Indexed)
	case *plan.Scatter:
		c = lookup(w.Indexed)
	case *plan.Attention:
		c = attention(w)
	case *plan.AttentionGrad:
		c = attention(&w.Attention)
	default:
		c.step = step
	}
	for _, b := range [...]*plan.Buffer{c.indices, c.sequences.Queries, c.sequences.Keys} {
		if b != nil && b.Class == plan.InOut { // it may change between two checks
			c.step = step
		}
	}
	return c
}

// faultWords is a place for the fault words on the host.
func (e *executable) faultWords() staging.Piece {
	return staging.Piece{Offset: e.layout.faults, Data: mem.Alloc(faultBytes * len(e.checked))}
}

// conclude waits for a queued run's checks and host outputs. The fault words lie behind the small outputs, so one copy brings both.
func (e *executable) conclude() error {
	t := &e.transfers
	if len(e.checked) == 0 && len(t.staged) == 0 {
		return t.handOver()
	}
	faults, outputs := e.faultWords(), t.pieces(t.staged)
	if !t.streamsOut {
		if err := t.fetchDecided(append(outputs, faults)...); err != nil {
			return err
		}
		return e.firstFault(mem.As[int64](faults.Data))
	}
	if len(e.checked) > 0 {
		if err := t.fetchDecided(faults); err != nil {
			return err
		}
		if err := e.firstFault(mem.As[int64](faults.Data)); err != nil {
			return err
		}
	}
	if err := t.handOver(); err != nil {
		return err
	}
	return e.device.staging.Download(e.base, outputs...)
}
