//go:build !race

package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// With the outputs resident there is nothing left to allocate.
func TestATrainingStepAllocatesNothingOnTheCPU(t *testing.T) {
	m, solver := newTransformer(tensor.Float32, hopper, true), fusegraph.NewAdamSolver()
	vm := machine(t, m.ExprGraph, fusegraph.WithDevice("cpu"), fusegraph.WithResident(append(G.Nodes{m.loss}, m.weights...)...))
	model := G.NodesToValueGrads(m.weights)
	step := func() {
		check(t, vm.RunAll())
		check(t, solver.Step(model))
	}
	step()
	if n := testing.AllocsPerRun(10, step); n != 0 {
		t.Errorf("%v allocations a step", n)
	}
}
