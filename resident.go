package fusegraph

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/engine"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/resident"
)

// residentInput follows the tensor that a resident input is bound to.
type residentInput struct{ tensor *resident.Tensor }

func (r *residentInput) follow(in *frontend.Input) error {
	if r.tensor != nil && r.tensor.Value() == in.Value() {
		return nil
	}
	if _, err := in.Data(); err != nil {
		return err
	}
	err := r.release()
	r.tensor = resident.Hold(in.Value(), in.Type)
	return err
}

func (r *residentInput) on(in *frontend.Input, device backend.Device, d graph.DType) (backend.Memory, error) {
	if err := r.follow(in); err != nil {
		return nil, err
	}
	memory, err := r.tensor.On(device, d)
	if err != nil {
		return nil, fmt.Errorf("input %q: %w", in.Name, err)
	}
	return memory, nil
}

func (r *residentInput) release() error {
	if r.tensor == nil {
		return nil
	}
	defer func() { r.tensor = nil }()
	return r.tensor.Release()
}

// resultKey tells resident outputs apart. Slice bounds can change a node's length between plans.
type resultKey struct {
	node *G.Node
	kind frontend.OutputKind
	len  int
}

// result returns where an output stays on the device, or nil if it goes to the host.
func (m *Machine) result(out *frontend.Output) *resident.Result {
	gradient := out.Kind == frontend.GradientOutput
	if !slices.Contains(m.config.resident, out.Node) || gradient && m.inputs[out.Node] == nil || !gradient && out.Node.Op() == nil {
		return nil
	}
	key := resultKey{out.Node, out.Kind, out.Type.Len()}
	switch {
	case m.results[key] != nil:
	case gradient:
		m.results[key] = resident.HoldGradient(out.Node, out.Type)
	default:
		m.results[key] = resident.NewResult(out.Type)
	}
	return m.results[key]
}

// eachResident calls f for the given nodes, or for all resident ones if there are none.
func (m *Machine) eachResident(action string, nodes []*G.Node, f func(n *G.Node, named bool) error) error {
	return m.locked(func() error {
		for _, n := range nodes {
			if n == nil {
				return fmt.Errorf("%s: a node is nil", action)
			}
			if !slices.Contains(m.config.resident, n) {
				return fmt.Errorf("%s: node %q is not resident; list it in WithResident", action, frontend.Name(n))
			}
		}
		named := len(nodes) > 0
		if !named {
			nodes = m.config.resident
		}
		for _, n := range nodes {
			if err := f(n, named); err != nil {
				return fmt.Errorf("%s: node %q: %w", action, frontend.Name(n), err)
			}
		}
		return nil
	})
}

// Upload sends the tensors of resident inputs to the device, after they were
// refilled on the host. It replaces what a [Solver] has changed there. With no
// nodes it uploads every resident input.
func (m *Machine) Upload(nodes ...*G.Node) error {
	return m.eachResident("Upload", nodes, func(n *G.Node, named bool) error {
		p := m.current
		i := slices.IndexFunc(p.Inputs, func(in *frontend.Input) bool { return in.Node == n })
		switch {
		case n.Op() != nil && named:
			return errors.New("it is computed, and only inputs can be uploaded")
		case i < 0 || p.held[i] == nil: // nothing reads it, or every run does
			return nil
		}
		if _, err := p.Inputs[i].Data(); err != nil {
			return err
		}
		if err := p.held[i].follow(p.Inputs[i]); err != nil {
			return err
		}
		err := p.held[i].tensor.Upload()
		for _, b := range p.Params() {
			if err == nil && b.Home == plan.Input && b.Index == i {
				_, err = p.held[i].tensor.On(p.Device(engine.Role{Index: i}), b.DType)
			}
		}
		return err
	})
}

// Download brings resident nodes to the host: an output's value, or an input's
// trained value and its gradient. Until the next run you may then change the
// input and its gradient there, as Gorgonia's solvers do. With no nodes it
// downloads every resident node.
func (m *Machine) Download(nodes ...*G.Node) error {
	return m.eachResident("Download", nodes, func(n *G.Node, _ bool) error {
		if t := resident.Find(n.Value()); m.inputs[n] != nil && t != nil {
			if err := t.Download(); err != nil {
				return err
			}
		}
		for i, out := range m.current.Outputs {
			r := m.current.results[i]
			if r == nil || out.Node != n || out.Kind == frontend.GradientOutput && resident.Gradient(n) == nil {
				continue
			}
			if err := r.Download(out.Replace); err != nil {
				return err
			}
		}
		return nil
	})
}
