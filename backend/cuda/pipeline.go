package cuda

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// mostStages bounds the cuts in each direction, since each costs the launch of a graph.
const mostStages = 48

// traffic lists the streamed parameters that must cross the bus before some work, and those that may after it.
type traffic struct{ inputs, outputs []int }

// trafficOf gives each streamed parameter to the first step that touches it, and to the last that writes it.
func (l *allocation) trafficOf(steps []*plan.Step) map[*plan.Step]traffic {
	of, arrived, left := map[*plan.Step]traffic{}, map[int]bool{}, map[int]bool{}
	for _, step := range steps {
		reads, writes := step.Work.Buffers()
		for _, b := range slices.Concat(reads, writes) {
			if i, streamed := l.streamed[b]; streamed && b.Class != plan.Output && !arrived[i] {
				arrived[i], of[step] = true, traffic{append(of[step].inputs, i), nil}
			}
		}
	}
	for _, step := range slices.Backward(steps) {
		_, writes := step.Work.Buffers()
		for _, b := range writes {
			if i, streamed := l.streamed[b]; streamed && !left[i] {
				left[i], of[step] = true, traffic{of[step].inputs, append(of[step].outputs, i)}
			}
		}
	}
	return of
}

// running lists the steps of the segments, which leave out those that launch nothing.
func (e *executable) running() (steps []*plan.Step) {
	for _, s := range e.segments {
		for _, t := range s.tasks {
			if t.step != nil {
				steps = append(steps, t.step)
			}
		}
		if s.host != nil {
			steps = append(steps, s.host)
		}
	}
	return steps
}

// pipeline gives each segment its traffic, and cuts segments so that the bus and the kernels
// work at once. A mesh's are left whole: a rank waits for each of its graphs.
func (e *executable) pipeline() {
	e.transfers.decisive, e.transfers.streamsOut = lastSegment, e.layout.streamsOut()
	steps := e.running()
	decisive := e.decisive(steps)
	if len(e.layout.streamed) == 0 && decisive == nil {
		return
	}
	of, limit := e.layout.trafficOf(steps), max(overlappedBytes, e.layout.hostBytes/mostStages)
	worthCut := func(params []int) bool {
		bytes := 0
		for _, i := range params {
			bytes += e.plan.Params[i].Bytes()
		}
		return bytes >= limit && e.peers == nil
	}
	var stages []*segment
	for _, whole := range e.segments {
		s := new(segment)
		for _, t := range whole.tasks {
			own := of[t.step]
			// Work should not wait for the inputs of later work, nor outputs for later work.
			if len(s.tasks) > 0 && (len(own.inputs) > 0 && worthCut(slices.Concat(s.inputs, own.inputs)) || worthCut(s.outputs)) {
				stages, s = append(stages, s), new(segment)
			}
			s.tasks = append(s.tasks, t)
			if s.add(own); decisive != nil && t.step == decisive {
				e.transfers.decisive = len(stages)
				stages, s = append(stages, s), new(segment)
			}
		}
		s.host = whole.host
		if s.add(of[s.host]); decisive != nil && s.host == decisive {
			e.transfers.decisive = len(stages)
		}
		stages = append(stages, s)
	}
	e.segments = stages
}

func (t *traffic) add(more traffic) {
	t.inputs, t.outputs = append(t.inputs, more.inputs...), append(t.outputs, more.outputs...)
}
