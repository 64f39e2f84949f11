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

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// Solver is a method, with its settings and its state. It is safe for concurrent use.
type Solver struct {
	mu       sync.Mutex
	stock    G.Solver // takes the options; never steps
	settings method.Settings
	state    *state
	err      error
}

// New returns a solver with Gorgonia's defaults for m.
func New(m method.Method, opts []G.SolverOpt) *Solver {
	s := &Solver{stock: stockOf(m), settings: method.Settings{Method: m}, state: &state{}}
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
	for _, opt := range opts {
		if opt == nil {
			s.err = errors.New("a solver option is nil")
			return
		}
		opt(s.stock)
	}
	if own := s.settings.Method; s.err == nil {
		s.settings, s.err = frontend.SolverSettings(s.stock)
		s.settings.Method = own
	}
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
	if err == nil {
		steps.Add(1)
		err = s.state.step(s.settings, model)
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
