// Package cpu runs plans on the host's cores, with vector kernels chosen for the
// processor at run time. Results do not depend on the number of threads.
//
// It serves this module alone, and may change in any release.
package cpu

import (
	"sync"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// Open returns the process's CPU device.
func Open() target.Device { return host() }

var host = sync.OnceValue(func() *device { return &device{simd.Supported()[0]} })

type device struct{ isa simd.ISA }

func (*device) Name() string { return "cpu" }

func (*device) Target() plan.Target { return planner{} }

type planner struct{}

// Fuses implements plan.Target: any epilogue runs on tiles that are still in cache.
func (planner) Fuses(p *plan.GEMM) bool { return p.Swap() == 0 }

// Needs implements plan.Target. Scratch memory belongs to the threads, not to the arena.
func (planner) Needs(w plan.Work) (plan.Needs, error) {
	if _, ok := w.(*plan.Host); ok {
		return plan.Needs{}, nil
	}
	return plan.Needs{Launches: 1}, nil
}
