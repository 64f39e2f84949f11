//go:build cu

package fusegraph

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/cu"
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// WithDevicePtrs exchanges these nodes' values with other GPU code, with no copy:
// inputs through [Machine.LetDevicePtr], and other nodes, which become resident,
// through [Machine.DevicePtr]. The values are row-major, in the node's own
// element type at every precision.
func WithDevicePtrs(nodes ...*G.Node) Option {
	return nodeSetting("WithDevicePtrs", machineCalls, nodes, func(c *config) {
		if c.foreign == nil {
			c.foreign = map[*G.Node]*foreign{}
		}
		for _, n := range nodes {
			if c.foreign[n] = new(foreign); n.Op() != nil {
				c.resident, c.source.Outputs = append(c.resident, n), append(c.source.Outputs, n)
			}
		}
	})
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

// LetDevicePtr makes every later run read the input n from p, which must be
// aligned to 256 bytes. The memory stays the caller's, who may refill it between
// runs, and must keep it until n is bound anew or the machine is closed.
func (m *Machine) LetDevicePtr(n *G.Node, p cu.DevicePtr) error {
	return m.onGPU("LetDevicePtr", n, func(device gpu.Device) error {
		if n.Op() != nil {
			return errors.New("it is computed, and only inputs can be bound")
		}
		memory, err := device.Borrow(uint64(p), graph.Shape(n.Shape()).Len()*int(n.Dtype().Size()))
		if err == nil {
			m.config.foreign[n].memory = memory
		}
		return err
	})
}

// DevicePtr returns where the last run left the value of n. The memory is the
// machine's: the next run may overwrite it, and Close frees it. Runs are ordered
// with the default stream; work on a non-blocking stream must wait for them.
func (m *Machine) DevicePtr(n *G.Node) (p cu.DevicePtr, err error) {
	err = m.onGPU("DevicePtr", n, func(gpu.Device) error {
		i := slices.IndexFunc(m.current.Outputs, func(out *frontend.Output) bool { return out.Node == n })
		if i < 0 || m.current.results[i] == nil {
			return errors.New("it is an input, and only computed values have memory of the machine's")
		}
		value, err := m.current.results[i].Current()
		if err == nil {
			p = cu.DevicePtr(value.Memory.(gpu.Memory).Address())
		}
		return err
	})
	return p, err
}
