package cuda

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// The steps share a kernel and may run side by side, and each replay's maxima are below the last one's.
func TestMaximaKeepNothingFromOtherStepsOrRuns(t *testing.T) {
	open(t)
	const n, steps = 1 << 16, 4
	var d draft
	var args []target.Arg
	var inputs, maxima [steps][]float32
	for s := range steps {
		in, out := d.Buffer(plan.Input, graph.F32, n), d.Buffer(plan.Output, graph.F32, 1)
		d.Step(&plan.Loop{
			Rows: 1, Cols: n, Compute: graph.F32,
			Instrs: []plan.Instr{{Kind: plan.Load, View: plan.Dense(in, 1, n)}},
			Stores: []plan.Store{{Kind: plan.AbsMax, View: plan.View{Buffer: out}}},
		})
		inputs[s], maxima[s] = make([]float32, n), make([]float32, 1)
		args = append(args, host(inputs[s]), host(maxima[s]))
	}
	e := d.compile(t)
	for run := range 20 {
		amax := func(s int) float32 { return float32(1000 - 10*run - s) }
		for s, x := range inputs {
			clear(x)
			x[(run*7919+s*104729)%n] = -amax(s)
		}
		must(t, e.Run(args, philox.State{}))
		for s, got := range maxima {
			expect(t, got, func(int) float32 { return amax(s) })
		}
	}
}
