package resident

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// consumer says who uses up a resident gradient. Gorgonia's solvers assert that it is a *tensor.Dense, so they would panic
// on a handle, and no code of ours runs between their Grad and that assertion. So the first gradient comes to the
// host. If the program has zeroed it by the next run, as those solvers do, all later ones come there too.
type consumer uint8

const (
	unknown consumer = iota // before the first run
	offered                 // after it
	onHost
	onDevice
)

// Observe comes before a run. It reports whether code on the host has used up n's gradient, and so may have changed n.
func (r *Result) Observe(n *G.Node) (usedUp bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stepped {
		r.consumer = onDevice
	}
	if r.consumer != offered && r.consumer != onHost {
		return false
	}
	grad, _ := n.Grad() // n has a Deriv
	if dense, ok := grad.(*tensor.Dense); ok {
		usedUp = gvalue.Cleared(dense.Raw)
	}
	if usedUp {
		r.consumer = onHost
	}
	return usedUp
}

// WantedOnHost follows a successful run, and reports whether that must bring the gradient to the host.
func (r *Result) WantedOnHost() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch r.consumer {
	case unknown:
		r.consumer = offered
	case offered:
		r.consumer = onDevice
	}
	return r.consumer != onDevice
}

// Offered reports whether the gradient is on the host only in case a solver wants it there.
func (r *Result) Offered() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.consumer == offered || r.consumer == onHost
}
