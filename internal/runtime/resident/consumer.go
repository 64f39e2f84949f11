package resident

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// Observe comes before a run. It reports whether code on the host has zeroed n's
// gradient, as Gorgonia's solvers do, and so may have changed n.
func (r *Result) Observe(n *G.Node) (usedUp bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.offered {
		return false
	}
	grad, _ := n.Grad() // n has been given one
	if dense, ok := grad.(*tensor.Dense); ok && gvalue.Cleared(dense.Raw) {
		r.usedOnHost, usedUp = true, true
	}
	return usedUp
}

// Consumers returns how many steps our solvers have taken with the gradient, and whether code on the host has ever used it up.
func (r *Result) Consumers() (steps int, host bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.steps, r.usedOnHost
}

func (r *Result) wasStepped() bool {
	if r == nil {
		return false
	}
	steps, _ := r.Consumers()
	return steps > 0
}

// Offer records that the gradient has come to the host.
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
