package machine

import (
	"runtime"
	"slices"
	"sync"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// drifting holds the weights and states that ranks have found equal, and that each then updates
// for itself. Sums in another order let those drift apart, so they are not compared again.
var drifting sync.Map // of weak.Pointer[tensor.Dense]

// contents names what a resident input holds.
type contents struct {
	tensor  *resident.Tensor
	version uint64
}

// compareInputs catches ranks that have different values for the same part of an input.
func (m *Machine) compareInputs(p *program) error {
	c := m.config
	if c.World == nil {
		return nil
	}
	var inputs []ranks.Input
	var evolving []*tensor.Dense
	seen, evolves := map[*G.Node]contents{}, p.evolving()
	for i, in := range p.Inputs {
		if !c.World.Repeats(c.Mesh, p.Sharding.Inputs[i]) {
			continue
		}
		// A later value may be an output that each rank has fed back.
		input := ranks.Input{Name: in.Name, Spec: p.Sharding.Inputs[i], Rounded: m.compared != nil}
		dense, _ := in.Value().(*tensor.Dense)
		_, settled := drifting.Load(weak.Make(dense))
		if evolves(in) && dense != nil && !settled {
			evolving = append(evolving, dense)
		}
		if held := p.held[i]; held != nil && held.Follow(in) == nil {
			seen[in.Node] = contents{held.Tensor, held.Tensor.Version()}
			settled = settled || seen[in.Node] == m.compared[in.Node]
		}
		if !settled && (m.compared == nil || !evolves(in)) {
			var err error
			if input.Data, err = p.data(i); err != nil {
				return err
			}
		}
		inputs = append(inputs, input)
	}
	if err := p.Compare(inputs); err != nil {
		return err
	}
	for _, dense := range evolving {
		drifting.Store(weak.Make(dense), nil)
		runtime.AddCleanup(dense, func(key weak.Pointer[tensor.Dense]) { drifting.Delete(key) }, weak.Make(dense))
	}
	m.compared = seen
	return nil
}

// evolving returns a test for the inputs that have a gradient, or that a run replaces.
func (p *program) evolving() func(*frontend.Input) bool {
	learned := map[*G.Node]bool{}
	var states []*frontend.Output
	for _, out := range p.Outputs {
		switch out.Kind {
		case frontend.GradientOutput, frontend.UpdateOutput:
			learned[out.Node] = true
		case frontend.StateOutput:
			states = append(states, out)
		case frontend.ValueOutput:
		}
	}
	return func(in *frontend.Input) bool {
		return learned[in.Node] || slices.ContainsFunc(states, func(out *frontend.Output) bool { return out.Replaces(in) })
	}
}
