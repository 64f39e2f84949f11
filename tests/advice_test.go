package tests

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// dawdling makes a solver take far longer than any run.
type dawdling struct{ G.Solver }

func (d dawdling) Step(model []G.ValueGrad) error {
	time.Sleep(100 * time.Millisecond)
	return d.Solver.Step(model)
}

func TestASlowSolverOfGorgoniasIsNamedOnce(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	for want, solver := range []G.Solver{fusegraph.NewAdamSolver(), G.NewAdamSolver()} {
		var log strings.Builder
		slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
		n := newNet(tensor.Float32)
		w := n.random(1, 128, 128)
		loss := n.meanSquare(n.random(1, 2, 128), w)
		differentiate(t, loss, w)
		train(t, machine(t, n.ExprGraph, onCPU), dawdling{solver}, loss, G.Nodes{w}, 7)
		if got := strings.Count(log.String(), "fusegraph.NewAdamSolver"); got != want {
			t.Errorf("a %T gets the advice %d times:\n%s", solver, got, log.String())
		}
	}
}
