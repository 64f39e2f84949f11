package fusegraph

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/runtime/solver"
)

// Solver is a gorgonia.Solver that updates resident learnables on their device,
// so that weights, gradients and moments never cross the bus. It updates other
// learnables in host memory. Each constructor takes the options of its namesake
// in Gorgonia, and has its defaults and arithmetic.
type Solver struct{ impl *solver.Solver }

var _ G.Solver = (*Solver)(nil)

// NewVanillaSolver returns plain stochastic gradient descent.
func NewVanillaSolver(opts ...G.SolverOpt) *Solver { return &Solver{solver.New(method.Vanilla, opts)} }

// NewMomentum returns stochastic gradient descent with momentum. Unlike Gorgonia's, it
// applies L1 and L2 to the weight and not to its velocity, and gives a scalar momentum too.
func NewMomentum(opts ...G.SolverOpt) *Solver { return &Solver{solver.New(method.Momentum, opts)} }

// NewRMSPropSolver returns RMSProp.
func NewRMSPropSolver(opts ...G.SolverOpt) *Solver { return &Solver{solver.New(method.RMSProp, opts)} }

// NewAdamSolver returns Adam.
func NewAdamSolver(opts ...G.SolverOpt) *Solver { return &Solver{solver.New(method.Adam, opts)} }

// NewAdamW returns Adam with decoupled weight decay, which gorgonia.WithRho
// sets. Gorgonia's own AdamW leaves the weights unchanged, so this one follows
// Loshchilov and Hutter instead.
func NewAdamW(opts ...G.SolverOpt) *Solver { return &Solver{solver.New(method.AdamW, opts)} }

// NewAdaGradSolver returns AdaGrad. Gorgonia's own ignores every option; this one
// takes WithLearnRate, WithEps, WithClip and WithL2Reg.
func NewAdaGradSolver(opts ...G.SolverOpt) *Solver {
	return &Solver{solver.New(method.AdaGrad, opts)}
}

// NewBarzilaiBorweinSolver returns gradient descent whose rate follows from the last two steps. It
// works in host memory, so resident learnables and their gradients cross the bus at each step.
func NewBarzilaiBorweinSolver(opts ...G.SolverOpt) *Solver {
	return &Solver{solver.New(method.BarzilaiBorwein, opts)}
}

// Set changes settings between steps. It compiles no kernel again.
func (s *Solver) Set(opts ...G.SolverOpt) { s.impl.Set(opts) }

// SetGroup gives some learnables options of their own, such as gorgonia.WithRho(0) for no weight decay. They follow
// the solver's other settings. A later call for a node replaces its options, and for the same nodes compiles nothing.
func (s *Solver) SetGroup(nodes G.Nodes, opts ...G.SolverOpt) { s.impl.SetGroup(nodes, opts) }

// SetClipNorm makes each step first scale its gradients, of all groups together, to a 2-norm of at most this
// bound, as PyTorch's clip_grad_norm_ does. If the norm is not finite the step fails. 0 turns clipping off.
func (s *Solver) SetClipNorm(most float64) { s.impl.SetClipNorm(most) }

// GradNorm returns the norm of the last step's gradients, before clipping. That step must have had a bound, which may be +Inf.
func (s *Solver) GradNorm() (float64, error) { return s.impl.GradNorm() }

// Step updates the learnables from their gradients, and zeroes those. List the
// learnables in the same order each time. On a GPU it waits only for a norm. No run,
// Download or Close on another goroutine sees part of a step, and one that fails changes nothing.
func (s *Solver) Step(model []G.ValueGrad) error { return s.impl.Step(model) }

// Close frees the solver's moments now, and not when it is collected. The weights are not affected.
func (s *Solver) Close() error { return s.impl.Close() }
