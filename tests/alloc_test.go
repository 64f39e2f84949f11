//go:build !race

package tests

import (
	"runtime"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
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

// Both the guard and the kernel need the mask's elements in order.
func TestAGuardedViewIsCopiedOnceARun(t *testing.T) {
	const length = 512
	n := newNet(tensor.Float32)
	q, mask := n.random(1, 1, 1, length, 2), n.random(1, length, length)
	view := viewOf(mask.Value().(*tensor.Dense), true)
	check(t, G.Let(mask, view))
	y := must(nn.Attention(q, q, q, nn.AttentionOptions{Mask: mask}))
	m := runOnce(t, n.ExprGraph, fusegraph.WithDevice("cpu"))
	first := floats(t, y.Value())
	check(t, view.SetAt(float32(1000), 0, 7))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	check(t, m.RunAll())
	runtime.ReadMemStats(&after)
	if copies := float64(after.TotalAlloc-before.TotalAlloc) / (4 * length * length); copies > 1.5 {
		t.Errorf("a run allocates %.1f times the mask", copies)
	}
	copy(first, floats(t, q.Value())[14:16])
	wantClose(t, "y after the mask changed", floats(t, y.Value()), first, 1e-6)
}
