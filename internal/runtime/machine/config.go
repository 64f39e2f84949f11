package machine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/runtime/devices"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
)

// Config is what a machine's options say. Of the Settings, those that name a device are found from the rest.
type Config struct {
	engine.Settings
	Source     frontend.Options
	DeviceName string // as asked for, and then the device's own
	BySize     bool   // DeviceName is "cpu" until the graph proves large enough for "auto"
	Arch       string // to plan for, in the place of a device
	Precision  string // for reports and errors
	WithoutFP8 []*G.Node
	Resident   []*G.Node
	Foreign    []*G.Node // see foreign
	Random     philox.State
	Seeded     bool // by the user
	Shardings  []Sharding
	Timeout    time.Duration // of a mesh; 0 for the default
	Log        Log
	// KeepsRuns makes a handle keep the value of its own run, as a tensor would, and not follow its node.
	KeepsRuns bool

	deviceNote string // why the device is not the one that a user might expect
	foreign    map[*G.Node]*foreign
	specs      map[*G.Node]mesh.Spec
}

// settle checks the options against each other, and opens the device that they ask for.
func (c *Config) settle(runs bool) error {
	if err := c.checkMesh(); err != nil {
		return err
	}
	if len(c.Foreign) > 0 {
		c.foreign = map[*G.Node]*foreign{}
	}
	for _, n := range c.Foreign {
		c.foreign[n] = new(foreign)
	}
	for _, n := range c.WithoutFP8 {
		c.FP8.Without = append(c.FP8.Without, frontend.Name(n))
	}
	return c.chooseDevice(runs)
}

func (c *Config) chooseDevice(runs bool) (err error) {
	var chosen devices.Choice
	if c.Mesh == nil {
		chosen, err = devices.Choose(c.DeviceName, c.Arch)
	} else {
		chosen, err = devices.ChooseOnMesh(c.DeviceName, c.Arch, c.Mesh, runs)
	}
	c.Device, c.World, c.Target, c.DeviceName, c.deviceNote = chosen.Device, chosen.World, chosen.Target, chosen.Name, chosen.Note
	return err
}

// checkNodes wants the nodes that options name to be of the machine's graph.
func (c *Config) checkNodes(source *frontend.Source) error {
	check := func(option string, nodes ...*G.Node) error {
		if i := slices.IndexFunc(nodes, func(n *G.Node) bool { return !source.Has(n) }); i >= 0 {
			return fmt.Errorf("%s: node %q belongs to another graph", option, frontend.Name(nodes[i]))
		}
		return nil
	}
	var err error
	for _, s := range c.Shardings {
		err = cmp.Or(err, check("WithSharding", s.Node))
	}
	return errors.Join(err, check("WithoutFP8", c.WithoutFP8...), check("WithResident", c.Resident...))
}

func (c *Config) checkPrecision(g *graph.Graph) error {
	single := func(n *graph.Node) bool { return n.Out[0].DType == graph.F32 }
	if (c.Storage != 0 || c.TF32) && len(g.Nodes) > 0 && !slices.ContainsFunc(g.Nodes, single) {
		return fmt.Errorf("WithPrecision(%s) applies to float32 values, and the graph has none: build it in float32", c.Precision)
	}
	return nil
}
