package fusegraph

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// foreign is a node whose value other code on the device writes or reads in
// place, so it keeps the node's own element type. Only the cu build tag makes any.
type foreign struct {
	memory target.Memory // an input's, once it is bound
}

func (*foreign) param(t graph.Type) plan.Param { return plan.Param{Resident: true, DType: t.DType} }

func (f *foreign) bound(in *frontend.Input) (target.Memory, error) {
	switch {
	case f.memory == nil:
		return nil, fmt.Errorf("input %q has no value: bind it with LetDevicePtr", in.Name)
	case in.Value() != nil:
		return nil, fmt.Errorf("input %q is read from a device pointer, so its tensor on the host would be ignored: give it none", in.Name)
	}
	return f.memory, nil
}

// data fetches an input's contents, for a plan that depends on them.
func (f *foreign) data(in *frontend.Input) (graph.Tensor, error) {
	memory, err := f.bound(in)
	if err != nil {
		return graph.Tensor{}, err
	}
	t := graph.NewTensor(in.Type, nil)
	return t, memory.Download(t.Bytes)
}

// markForeign changes the signature for the foreign nodes among p's inputs and outputs.
func (p *program) markForeign(inputs, outputs []plan.Param) error {
	for i, in := range p.Inputs {
		if f := p.foreign[in.Node]; f != nil {
			inputs[i] = f.param(in.Type)
		}
	}
	for i, out := range p.Outputs {
		switch f := p.foreign[out.Node]; {
		case f == nil:
		case out.Kind == frontend.GradientOutput:
			return fmt.Errorf("input %q is read from a device pointer, and cannot hold a gradient: leave it out of Grad", frontend.Name(out.Node))
		case p.results[i] != nil:
			outputs[i] = f.param(out.Type)
		}
	}
	return nil
}
