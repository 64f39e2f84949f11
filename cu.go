//go:build cu

package fusegraph

import (
	"gorgonia.org/cu"
	G "gorgonia.org/gorgonia"
)

// WithDevicePtrs exchanges these nodes' values with other GPU code, with no copy:
// inputs through [Machine.LetDevicePtr], and other nodes, which become resident,
// through [Machine.DevicePtr]. The values are row-major, in the node's own
// element type at every precision.
func WithDevicePtrs(nodes ...*G.Node) Option {
	return nodeSetting("WithDevicePtrs", machineCalls, nodes, func(c *config) {
		c.Foreign = append(c.Foreign, nodes...)
		for _, n := range nodes {
			if n.Op() != nil {
				c.Resident, c.Source.Outputs = append(c.Resident, n), append(c.Source.Outputs, n)
			}
		}
	})
}

// LetDevicePtr makes every later run read the input n from p, which must be
// aligned to 256 bytes. The memory stays the caller's, who may refill it between
// runs, and must keep it until n is bound anew or the machine is closed.
func (m *Machine) LetDevicePtr(n *G.Node, p cu.DevicePtr) error {
	return m.get().LetAddress(n, uint64(p))
}

// DevicePtr returns where the last run left the value of n. The memory is the
// machine's: the next run may overwrite it, and Close frees it. Runs are ordered
// with the default stream; work on a non-blocking stream must wait for them.
func (m *Machine) DevicePtr(n *G.Node) (p cu.DevicePtr, err error) {
	address, err := m.get().Address(n)
	return cu.DevicePtr(address), err
}
