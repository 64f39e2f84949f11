package resident

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// Consumer says who uses up a resident gradient. Gorgonia's solvers assert that it is a *tensor.Dense, so they would panic
// on a handle, and no code of ours runs between their Grad and that assertion. So gradients come to the host until it is known.
type Consumer uint8

const (
	Unknown Consumer = iota
	Host             // the program has zeroed it there, as Gorgonia's solvers do
	Solver           // one of ours
)

// Observe comes before a run. It reports whether code on the host has used up n's gradient, and so may have changed n.
func (r *Result) Observe(n *G.Node) (usedUp bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.offered {
		return false
	}
	grad, _ := n.Grad() // n has a Deriv
	if dense, ok := grad.(*tensor.Dense); ok && gvalue.Cleared(dense.Raw) {
		r.consumer, usedUp = Host, true
	}
	return usedUp
}

// Consumer returns who has used the gradient up last.
func (r *Result) Consumer() Consumer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.consumer
}

// Offer records that the gradient has come to the host, though nobody has asked for it.
func (r *Result) Offer() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.offered = true
}

// Offered reports whether that has happened since the last run or step.
func (r *Result) Offered() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.offered
}
