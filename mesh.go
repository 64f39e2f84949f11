package fusegraph

import (
	"errors"
	"fmt"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/runtime/machine"
)

// WithMeshAxis adds an axis to the mesh of ranks that the graph is spread over.
// Ranks are numbered with the last axis changing fastest. Under torchrun, mpirun
// or srun each process is one rank, and all must make the same calls in the same
// order. On the CPU one process runs them all, to test or try a layout.
func WithMeshAxis(name string, size int) Option {
	return Option{"WithMeshAxis", machineCalls, func(c *config) error {
		c.Mesh = append(c.Mesh, mesh.Axis{Name: name, Size: size})
		return c.Mesh.Check()
	}}
}

// WithSharding splits an input over the mesh. For each of its axes it takes the
// name of a mesh axis, several joined as in "dp+sp", or "" to leave it whole. The
// compiler works out the rest. The node keeps its whole shape and its whole tensor.
func WithSharding(node *G.Node, axes ...string) Option {
	return Option{"WithSharding", machineCalls, func(c *config) error {
		switch {
		case node == nil:
			return errors.New("the node is nil")
		case node.Op() != nil:
			return fmt.Errorf("node %q is not an input; shard the inputs that it is computed from", frontend.Name(node))
		case slices.ContainsFunc(c.Shardings, func(s machine.Sharding) bool { return s.Node == node }):
			return fmt.Errorf("input %q is sharded twice", frontend.Name(node))
		}
		c.Shardings = append(c.Shardings, machine.Sharding{Node: node, Axes: axes})
		return nil
	}}
}

// WithMeshTimeout bounds each wait for the other ranks: to connect, for a whole
// run, and for a download. A call that takes longer fails. The default is 10 minutes.
func WithMeshTimeout(d time.Duration) Option {
	return Option{"WithMeshTimeout", machineCalls, func(c *config) error {
		if c.Timeout = d; d <= 0 {
			return fmt.Errorf("want a positive duration, got %v", d)
		}
		return nil
	}}
}
