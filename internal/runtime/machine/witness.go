package machine

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// witness stands in for the checksums that a run has skipped: its plan must give the same results again, bit for bit.
type witness struct {
	plan    *engine.Compiled // not loaded; nil if none was skipped
	results [][]byte         // by output, of the values
}

// twin returns a plan that can repeat a run of p exactly and with no effect, or nil.
func (m *Machine) twin(p *program) *engine.Compiled {
	_, onCard := m.config.Device.(gpu.Device)
	values := slices.ContainsFunc(p.Outputs, func(o *frontend.Output) bool { return o.Kind == frontend.ValueOutput })
	if onCard || !values || p.Origin.RunsHostOps() || slices.ContainsFunc(p.Params(), func(b *plan.Buffer) bool { return b.Resident }) {
		return nil
	}
	return p.Twin()
}

func (w *witness) note(p *program) {
	w.plan, w.results = p.twin, append(w.results[:0], p.buffers...)
	for i, out := range p.Outputs {
		if out.Kind != frontend.ValueOutput { // a solver or the next run overwrites it
			w.results[i] = nil
		}
	}
}

// confirm fails unless the inputs that the record has are those of its run.
func (r *record) confirm() error {
	w := &r.witness
	if w.plan == nil {
		return nil
	}
	again := make([][]byte, len(w.results))
	err := w.plan.Run(func(role engine.Role, b *plan.Buffer) ([]byte, target.Memory, error) {
		i := role.Index
		if role.Output {
			again[i] = mem.Alloc(b.Bytes())
			return again[i], nil, nil
		}
		t, err := r.snapshots[i].get(r.inputs[i], nil, i)
		if err != nil {
			return nil, nil, fmt.Errorf("input %q: %w", r.inputs[i].Name, err)
		}
		return t.Bytes, nil, nil
	}, r.random)
	if err = errors.Join(err, w.plan.Close()); err != nil {
		return err
	}
	for i, result := range w.results {
		if result != nil && !bytes.Equal(result, again[i]) {
			r.lost = true
			return fmt.Errorf("an input or a result of its run: %w", resident.ErrOverwritten)
		}
	}
	w.plan = nil
	return nil
}
