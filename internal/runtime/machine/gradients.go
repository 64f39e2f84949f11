package machine

import (
	"errors"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// patience is how many runs may replace a gradient that nobody has used, before it seems that nobody will.
const patience = 2

// noteConsumers learns from what has become of the last run's resident gradients.
func (m *Machine) noteConsumers() error {
	for i, k := range m.current.results {
		if k == nil || k.shared == nil {
			continue
		}
		n := m.current.Outputs[i].Node
		if k.shared.Observe(n) {
			if err := resident.Refresh(n.Value()); err != nil {
				return err
			}
		}
		m.ownSolver = m.ownSolver || k.shared.Consumer() == resident.Solver
	}
	return nil
}

// wantedOnHost reports whether one of Gorgonia's solvers may be about to use a gradient.
// A sum may grow for any number of runs before the first step.
func (m *Machine) wantedOnHost(out *frontend.Output, k *kept) bool {
	if consumer := k.Consumer(); consumer != resident.Unknown {
		return consumer == resident.Host
	}
	return !m.ownSolver && (m.runs < patience || out.Accumulates && !m.config.Source.Eval)
}

// offerGradients follows a successful run.
func (m *Machine) offerGradients(p *program) (err error) {
	for i, k := range p.results {
		if out := p.Outputs[i]; k != nil && k.Result == k.shared && m.wantedOnHost(out, k) {
			k.Offer()
			err = errors.Join(err, k.download(out, true), resident.Refresh(out.Node.Value())) // such a solver changes the weight, and does not say so
		}
	}
	m.runs++
	return err
}
