package fusegraph

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/passes"
)

// defaultMeshTimeout leaves room for a rank that compiles kernels or writes a checkpoint while the others wait.
const defaultMeshTimeout = 10 * time.Minute

// meshConfig is what the options say of a mesh, beyond its axes.
type meshConfig struct {
	shardings []sharding
	specs     map[*G.Node]mesh.Spec
	timeout   time.Duration // 0 for the default
}

type sharding struct {
	node *G.Node
	axes []string
}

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
		case slices.ContainsFunc(c.shardings, func(s sharding) bool { return s.node == node }):
			return fmt.Errorf("input %q is sharded twice", frontend.Name(node))
		}
		c.shardings = append(c.shardings, sharding{node, axes})
		return nil
	}}
}

// WithMeshTimeout bounds each wait for the other ranks: to connect, for a whole
// run, and for a download. A call that takes longer fails. The default is 10 minutes.
func WithMeshTimeout(d time.Duration) Option {
	return Option{"WithMeshTimeout", machineCalls, func(c *config) error {
		if c.timeout = d; d <= 0 {
			return fmt.Errorf("want a positive duration, got %v", d)
		}
		return nil
	}}
}

// checkMesh reads the shardings, once all the options are in.
func (c *config) checkMesh() (err error) {
	switch {
	case c.Mesh == nil && c.shardings != nil:
		return errors.New("WithSharding means nothing without a mesh: add WithMeshAxis")
	case c.Mesh == nil && c.timeout != 0:
		return errors.New("WithMeshTimeout means nothing without a mesh: add WithMeshAxis")
	case c.Mesh != nil && c.foreign != nil:
		return errors.New("WithDevicePtrs cannot be used on a mesh, where no GPU holds a value whole")
	}
	c.specs = map[*G.Node]mesh.Spec{}
	for _, s := range c.shardings {
		if c.specs[s.node], err = c.Mesh.Spec(s.node.Shape(), s.axes); err != nil {
			return fmt.Errorf("WithSharding: input %q: %w", frontend.Name(s.node), err)
		}
	}
	return nil
}

// checkShardings wants every sharded node to be of the machine's graph.
func (m *Machine) checkShardings() error {
	for _, s := range m.config.shardings {
		if !m.source.Has(s.node) {
			return fmt.Errorf("WithSharding: node %q belongs to another graph", frontend.Name(s.node))
		}
	}
	return nil
}

// markSharded adds to the signature what is fixed about the split of p's inputs and gradients.
func (c *config) markSharded(p *program, sig *passes.Signature) {
	if c.Mesh == nil {
		return
	}
	sig.Specs, sig.Like = map[int]mesh.Spec{}, map[int]int{}
	inputOf := map[*G.Node]int{}
	for i, in := range p.Inputs {
		inputOf[in.Node] = i
		if spec, given := c.specs[in.Node]; given {
			sig.Specs[i] = spec
		} else if t := resident.Find(in.Value()); p.held[i] != nil && t != nil && c.World != nil {
			// Any other split would send the value through the host after each training step.
			if spec, found := c.World.SpecAmong(t.Devices(), c.Mesh); found && c.Mesh.Fits(spec, in.Type.Shape) {
				sig.Specs[i] = spec
			}
		}
	}
	for i, out := range p.Outputs {
		if input, read := inputOf[out.Node]; read && out.Kind == frontend.GradientOutput {
			sig.Like[i] = input
		}
	}
}

// limitWaits makes this machine's timeout the one for the waits that follow.
func (c *config) limitWaits() {
	if c.World != nil {
		c.World.SetTimeout(cmp.Or(c.timeout, defaultMeshTimeout))
	}
}

// join waits until every rank has made this machine, and takes rank 0's seed.
func (m *Machine) join() (err error) {
	c := m.config
	if c.World == nil {
		return nil
	}
	c.limitWaits()
	var given uint64
	if c.seeded {
		given = c.random.Seed
	}
	specs := make([]mesh.Spec, len(m.current.Inputs))
	for i, in := range m.current.Inputs {
		specs[i] = c.specs[in.Node]
	}
	c.random.Seed, err = c.World.Agree(ranks.Fingerprint(c.Fingerprint(m.current.Source), specs, given, c.random.Run), c.random.Seed)
	return err
}
