package randgraph

import (
	"errors"
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// Check runs p, a plan of the case's graph with all parameters on the host, and
// compares it with the interpreter. An output's error is measured against its
// largest element, or 1 if that is less.
func (c Case) Check(device target.Device, p *plan.Plan, tolerance float64) (err error) {
	random := philox.State{Seed: 5, Run: 2}
	want, err := graph.Eval(c.Graph, c.Inputs, random.Seed, random.Run)
	if err != nil {
		return err
	}
	got := make([]graph.Tensor, len(want))
	args := make([]target.Arg, len(p.Params))
	for i, b := range p.Params {
		if b.Class == plan.Input {
			args[i].Host = graph.NewTensor(c.Graph.Inputs[b.Index].Type, c.Inputs[b.Index]).Bytes
		} else {
			got[b.Index] = graph.NewTensor(c.Graph.Outputs[b.Index].Type, []float64{math.NaN()})
			args[i].Host = got[b.Index].Bytes
		}
	}
	executable, err := device.Compile(p)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, executable.Close()) }()
	if err := executable.Run(args, random); err != nil {
		return err
	}
	for k, values := range want {
		largest := 1.0
		for _, x := range values {
			largest = max(largest, math.Abs(x))
		}
		for i, x := range values {
			if y := got[k].At(i); !(math.Abs(x-y) <= tolerance*largest) {
				return fmt.Errorf("output %d, element %d: got %v, want %v", k, i, y, x)
			}
		}
	}
	return nil
}
