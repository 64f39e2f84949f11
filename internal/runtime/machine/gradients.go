package machine

import (
	"errors"

	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// Gorgonia's solvers assert that a weight and its gradient are each a *tensor.Dense, and no code of ours
// runs before that. So while a resident weight is on the host, every run brings its gradient there too.

// A gradient that no solver has ever used stays on the device all the same, once it is plain that none will.
const (
	idleSteps   = 8 // of our solvers, which have all left it out: the weight is frozen
	idleRepeats = 2 // runs on the same inputs as the run before, all of them resident
)

// idleness is the evidence for that.
type idleness struct {
	steps, repeats int
	inputs         []contents // of the last run
}

// noteConsumers learns from what has become of the last run's resident gradients.
func (m *Machine) noteConsumers() error {
	for i, k := range m.current.results {
		if k == nil || k.shared == nil {
			continue
		}
		if n := m.current.Outputs[i].Node; k.shared.Observe(n) {
			if err := resident.Refresh(n.Value()); err != nil {
				return err
			}
		}
		if m.idle.steps < idleSteps {
			steps, _ := k.shared.Consumers()
			m.idle.steps = max(m.idle.steps, steps)
		}
	}
	return nil
}

// noteInputs reports whether p's inputs are all resident, and as they were at the last call.
func (e *idleness) noteInputs(p *program) bool {
	same := len(e.inputs) == len(p.held)
	if !same {
		e.inputs = make([]contents, len(p.held))
	}
	for i, held := range p.held {
		switch {
		case held == nil && p.Inputs[i].Node != nil:
			return false
		case held != nil && held.Tensor != nil:
			now := contents{held.Tensor, held.Tensor.Version()}
			same, e.inputs[i] = same && now == e.inputs[i], now
		}
	}
	return same
}

// wantedOnHost reports whether one of Gorgonia's solvers may be about to use a gradient.
func (m *Machine) wantedOnHost(out *frontend.Output, r *resident.Result) bool {
	if _, home := out.Node.Value().(*tensor.Dense); !home {
		return false
	}
	if steps, host := r.Consumers(); steps > 0 || host {
		return true
	}
	grows := out.Accumulates && !m.config.Source.Eval
	return m.idle.steps < idleSteps && (m.idle.repeats < idleRepeats || grows)
}

// offerGradients follows a successful run.
func (m *Machine) offerGradients(p *program) (err error) {
	if m.idle.repeats < idleRepeats && m.idle.inputs != nil && m.idle.noteInputs(p) {
		m.idle.repeats++
	}
	offered := false
	for i, k := range p.results {
		if out := p.Outputs[i]; k != nil && k.Result == k.shared && m.wantedOnHost(out, k.shared) {
			offered = true
			err = errors.Join(err, k.download(out, true), resident.Refresh(out.Node.Value())) // such a solver changes the weight, and does not say so
		} else if out.Kind == frontend.GradientOutput && out.Aside() {
			err = errors.Join(err, m.offerSum(out))
		}
	}
	if offered {
		m.idle.noteInputs(p)
	} else {
		m.idle.inputs = nil
	}
	return err
}

// offerSum does the same for another machine's sum, whose weight may have come home since that ran.
func (m *Machine) offerSum(out *frontend.Output) error {
	sum := resident.Withheld(frontend.Gradient(out.Node))
	if sum == nil || !m.wantedOnHost(out, sum) {
		return nil
	}
	return errors.Join(bringGradient(out, sum), resident.Refresh(out.Node.Value()))
}

// bringGradient makes a plain tensor the gradient that r has been.
func bringGradient(out *frontend.Output, r *resident.Result) error {
	data, err := r.Fetch()
	if err == nil {
		out.BindGradient(data)
		r.Offer()
	}
	return err
}
