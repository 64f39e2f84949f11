package plantest

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Draft is a plan that a test writes by hand.
type Draft struct{ plan.Plan }

// Buffer adds a new buffer. One in the arena shares its memory with no other.
func (d *Draft) Buffer(class plan.StorageClass, dtype graph.DType, n int) *plan.Buffer {
	b := Buffer(dtype, n)
	b.Name = "buffer"
	d.adopt(b, class)
	return b
}

// Resident adds a float32 parameter that is passed as device memory.
func (d *Draft) Resident(class plan.StorageClass, n int) *plan.Buffer {
	b := d.Buffer(class, graph.F32, n)
	b.Resident = true
	return b
}

func (d *Draft) adopt(b *plan.Buffer, class plan.StorageClass) {
	b.ID, b.Class, d.Buffers = len(d.Buffers), class, append(d.Buffers, b)
	if class == plan.Arena {
		b.Offset = d.ArenaBytes
		d.ArenaBytes += (b.Bytes()/plan.Align + 1) * plan.Align
	} else if class != plan.Constant {
		d.Params = append(d.Params, b)
	}
}

// Step appends a step. Those of its buffers that the plan lacks become parameters, the ones that it reads first.
func (d *Draft) Step(w plan.Work) {
	reads, writes := w.Buffers()
	for _, b := range slices.Concat(reads, writes) {
		switch {
		case slices.Contains(d.Buffers, b):
		case !slices.Contains(reads, b):
			d.adopt(b, plan.Output)
		case slices.Contains(writes, b):
			d.adopt(b, plan.InOut)
		default:
			d.adopt(b, plan.Input)
		}
	}
	d.Steps = append(d.Steps, &plan.Step{Name: "test", Sources: []string{"node"}, Work: w})
}

// PlanOf wraps one step in a plan whose parameters are all its buffers.
func PlanOf(w plan.Work) *plan.Plan {
	var d Draft
	d.Step(w)
	return &d.Plan
}
