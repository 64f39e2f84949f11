package machine

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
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

// onGPU runs f for a node that was given to WithDevicePtrs.
func (m *Machine) onGPU(action string, n *G.Node, f func(gpu.Device) error) error {
	return m.locked(resident.Using, func() (err error) {
		if n == nil {
			return fmt.Errorf("%s: the node is nil", action)
		}
		switch device, ok := m.config.Device.(gpu.Device); {
		case m.config.foreign[n] == nil || !m.source.Has(n):
			err = errors.New("it must be a node of the machine's graph, listed in WithDevicePtrs")
		case !ok:
			err = errors.New(`the machine runs on the CPU; make it with WithDevice("cuda")`)
		default:
			err = f(device)
		}
		if err != nil {
			return fmt.Errorf("%s: node %q: %w", action, frontend.Name(n), err)
		}
		return nil
	})
}

// LetAddress binds a foreign input to device memory that stays the caller's.
func (m *Machine) LetAddress(n *G.Node, address uint64) error {
	return m.onGPU("LetDevicePtr", n, func(device gpu.Device) error {
		if n.Op() != nil {
			return errors.New("it is computed, and only inputs can be bound")
		}
		memory, err := device.Borrow(address, graph.Shape(n.Shape()).Len()*int(n.Dtype().Size()))
		if err == nil {
			m.config.foreign[n].memory = memory
		}
		return err
	})
}

// Address returns where the last run left a foreign node's value.
func (m *Machine) Address(n *G.Node) (address uint64, err error) {
	err = m.onGPU("DevicePtr", n, func(gpu.Device) error {
		i := slices.IndexFunc(m.current.Outputs, func(out *frontend.Output) bool { return out.Node == n })
		if i < 0 || m.current.results[i] == nil {
			return errors.New("it is an input, and only computed values have memory of the machine's")
		}
		value, err := m.current.results[i].Current()
		if err == nil {
			address = value.Memory.(gpu.Memory).Address()
		}
		return err
	})
	return address, err
}
