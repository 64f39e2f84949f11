package machine

import (
	"cmp"
	"errors"
	"fmt"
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

// Sharding gives each axis of an input the mesh axes that split it.
type Sharding struct {
	Node *G.Node
	Axes []string
}

// checkMesh reads the shardings, once all the options are in.
func (c *Config) checkMesh() (err error) {
	switch {
	case c.Mesh == nil && c.Shardings != nil:
		return errors.New("WithSharding means nothing without a mesh: add WithMeshAxis")
	case c.Mesh == nil && c.Timeout != 0:
		return errors.New("WithMeshTimeout means nothing without a mesh: add WithMeshAxis")
	case c.Mesh != nil && c.Foreign != nil:
		return errors.New("WithDevicePtrs cannot be used on a mesh, where no GPU holds a value whole")
	}
	c.specs = map[*G.Node]mesh.Spec{}
	for _, s := range c.Shardings {
		if c.specs[s.Node], err = c.Mesh.Spec(s.Node.Shape(), s.Axes); err != nil {
			return fmt.Errorf("WithSharding: input %q: %w", frontend.Name(s.Node), err)
		}
	}
	return nil
}

// markSharded adds to the signature what is fixed about the split of p's inputs and gradients.
func (c *Config) markSharded(p *program, sig *passes.Signature) {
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
func (c *Config) limitWaits() {
	if c.World != nil {
		c.World.SetTimeout(cmp.Or(c.Timeout, defaultMeshTimeout))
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
	if c.Seeded {
		given = c.Random.Seed
	}
	specs := make([]mesh.Spec, len(m.current.Inputs))
	for i, in := range m.current.Inputs {
		specs[i] = c.specs[in.Node]
	}
	c.Random.Seed, err = c.World.Agree(ranks.Fingerprint(c.Fingerprint(m.current.Source), specs, given, c.Random.Run), c.Random.Seed)
	return err
}
