// Package solver updates weights from their gradients where they live, with
// the arithmetic of Gorgonia's solvers.
package solver

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// Solver is a method, with its settings and its state. It is safe for concurrent use.
type Solver struct {
	mu       sync.Mutex
	stock    G.Solver // takes the options; never steps
	settings method.Settings
	groups   groups
	clipNorm float64 // 0 for none
	state    *state
	err      error
}

// New returns a solver with Gorgonia's defaults for m.
func New(m method.Method, opts []G.SolverOpt) *Solver {
	s := &Solver{stock: stockOf(m), settings: method.Settings{Method: m}, groups: groups{map[*G.Node]*group{}, map[gvalue.Span]member{}}, state: &state{}}
	s.Set(opts)
	// Gorgonia's solvers have no Close, so ported programs will not call ours.
	runtime.AddCleanup(s, func(left *state) { _ = left.close() }, s.state)
	return s
}

// stockOf returns the solver of Gorgonia's that has m's settings.
func stockOf(m method.Method) G.Solver {
	switch m {
	case method.Momentum:
		return G.NewMomentum()
	case method.RMSProp, method.AdaGrad: // no option reaches Gorgonia's AdaGrad, whose defaults are RMSProp's
		return G.NewRMSPropSolver()
	case method.Adam:
		return G.NewAdamSolver()
	case method.AdamW:
		return G.NewAdamW()
	case method.BarzilaiBorwein:
		return G.NewBarzilaiBorweinSolver()
	default:
		return G.NewVanillaSolver()
	}
}

// Set applies options. A bad one fails every later step.
func (s *Solver) Set(opts []G.SolverOpt) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.settings, s.err = configure(s.stock, s.settings.Method, opts)
	}
	settled := map[*group]bool{}
	for _, g := range s.groups.byNode {
		if s.err == nil && !settled[g] {
			settled[g], s.err = true, s.settle(g)
		}
	}
}

// SetClipNorm bounds the norm of all gradients together. A bad bound fails every later step.
func (s *Solver) SetClipNorm(most float64) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch s.clipNorm = most; {
	case s.err != nil:
	case !(most >= 0):
		s.err = fmt.Errorf("SetClipNorm: want a positive bound, or 0 for none, got %v", most)
	case most > 0 && s.settings.Method == method.BarzilaiBorwein:
		s.err = errors.New("SetClipNorm: Barzilai-Borwein finds its rate from the gradients as they are")
	}
}

// GradNorm returns the norm that the last step found.
func (s *Solver) GradNorm() (float64, error) {
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.state.measured {
			return s.state.norm, nil
		}
	}
	return 0, errors.New("fusegraph: GradNorm: the last step has measured none: call SetClipNorm before it, with +Inf if nothing is to be clipped")
}

var steps atomic.Uint64

// Steps counts the steps of all solvers.
func Steps() uint64 { return steps.Load() }

// Step updates the learnables, and zeroes their gradients.
func (s *Solver) Step(model []G.ValueGrad) error {
	if s == nil {
		return errors.New("fusegraph: the solver was not made by one of the New functions")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.err
	if s.state.measured = false; err == nil {
		steps.Add(1)
		err = s.state.step(s.settings, s.groups, s.clipNorm, model)
	}
	if err != nil {
		return fmt.Errorf("fusegraph: %w", err)
	}
	return nil
}

// Close frees the moments, and fails every later step.
func (s *Solver) Close() error {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = errors.New("the solver is closed")
	if err := s.state.close(); err != nil {
		return fmt.Errorf("fusegraph: %w", err)
	}
	return nil
}
