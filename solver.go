package fusegraph

import (
	"errors"
	"runtime"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/runtime/solver"
)

// Solver is a gorgonia.Solver that updates resident learnables on their device,
// so that weights, gradients and moments never cross the bus. It updates other
// learnables in host memory. Each constructor takes the options of its namesake
// in Gorgonia, and has its defaults and arithmetic.
type Solver struct {
	mu       sync.Mutex
	stock    G.Solver // holds the settings; never steps
	settings method.Settings
	state    *solver.State
	err      error
}

var _ G.Solver = (*Solver)(nil)

func newSolver(stock G.Solver, opts []G.SolverOpt) *Solver {
	s := &Solver{stock: stock, state: &solver.State{}}
	s.Set(opts...)
	// Gorgonia's solvers have no Close, so ported programs will not call ours.
	runtime.AddCleanup(s, func(state *solver.State) { _ = state.Close() }, s.state)
	return s
}

// NewVanillaSolver returns plain stochastic gradient descent.
func NewVanillaSolver(opts ...G.SolverOpt) *Solver { return newSolver(G.NewVanillaSolver(), opts) }

// NewMomentum returns stochastic gradient descent with momentum. Unlike Gorgonia's, it
// applies L1 and L2 to the weight and not to its velocity, and gives a scalar momentum too.
func NewMomentum(opts ...G.SolverOpt) *Solver { return newSolver(G.NewMomentum(), opts) }

// NewRMSPropSolver returns RMSProp.
func NewRMSPropSolver(opts ...G.SolverOpt) *Solver { return newSolver(G.NewRMSPropSolver(), opts) }

// NewAdamSolver returns Adam.
func NewAdamSolver(opts ...G.SolverOpt) *Solver { return newSolver(G.NewAdamSolver(), opts) }

// NewAdamW returns Adam with decoupled weight decay, which gorgonia.WithRho
// sets. Gorgonia's own AdamW leaves the weights unchanged, so this one follows
// Loshchilov and Hutter instead.
func NewAdamW(opts ...G.SolverOpt) *Solver { return newSolver(G.NewAdamW(), opts) }

// NewAdaGradSolver returns AdaGrad. Gorgonia's own ignores every option; this one
// takes WithLearnRate, WithEps, WithClip and WithL2Reg.
func NewAdaGradSolver(opts ...G.SolverOpt) *Solver {
	s := newSolver(G.NewRMSPropSolver(), opts) // which has those settings, with the same defaults
	s.settings.Method = method.AdaGrad
	return s
}

// NewBarzilaiBorweinSolver returns gradient descent whose rate follows from the last two steps. It
// works in host memory, so resident learnables and their gradients cross the bus at each step.
func NewBarzilaiBorweinSolver(opts ...G.SolverOpt) *Solver {
	return newSolver(G.NewBarzilaiBorweinSolver(), opts)
}

// Set changes settings between steps. It compiles no kernel again.
func (s *Solver) Set(opts ...G.SolverOpt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, opt := range opts {
		if opt == nil {
			s.err = errors.New("a solver option is nil")
			return
		}
		opt(s.stock)
	}
	if s.err == nil && s.stock != nil {
		own := s.settings.Method
		if s.settings, s.err = frontend.SolverSettings(s.stock); own == method.AdaGrad {
			s.settings.Method = own
		}
	}
}

// Step updates the learnables from their gradients, and zeroes those. List the
// learnables in the same order each time. On a GPU it does not wait. No run,
// Download or Close on another goroutine sees part of a step, and one that fails changes nothing.
func (s *Solver) Step(model []G.ValueGrad) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		return failure(s.err)
	case s.state == nil:
		return failure(errors.New("the solver was not made by one of the New functions"))
	}
	ownSteps.Add(1)
	return failure(s.state.Step(s.settings, model))
}

// Close frees the solver's moments now, and not when it is collected. The weights are not affected.
func (s *Solver) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err = errors.New("the solver is closed"); s.state == nil {
		return nil
	}
	return failure(s.state.Close())
}
