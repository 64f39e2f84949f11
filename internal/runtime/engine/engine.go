// Package engine takes a graph through the passes and lowering to a device,
// and keeps the results for reuse.
package engine

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
	"github.com/fusegraph/fusegraph/lower"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/precision"
	"github.com/fusegraph/fusegraph/passes/shard"
)

// Settings are the choices that hold for every graph of one machine.
type Settings struct {
	Device             target.Device // nil if nothing is to run
	Target             plan.Target
	Mesh               mesh.Mesh    // nil for one device
	World              *ranks.World // what runs the mesh, if anything is to
	Storage            graph.DType
	TF32               bool
	FitRange           bool               // with F16: scale the loss, and fail a run that overflows
	FP8                *precision.Options // nil unless products are to run in FP8
	Promote            int                // as in plan.GEMM, but 0 is the default and NoPromotion is none
	Deterministic      bool
	Without            []string
	WatchNaN, WatchInf bool
	Tuning             io.Writer // takes the tuner's progress; nil for no tuning
}

// Signature says how a graph's inputs and outputs are passed. A nil slice leaves all of them in host memory.
type Signature struct {
	Inputs, Outputs []plan.Param
	// Add lists the resident outputs that are added to what their memory holds.
	Add []int
	// Update maps a resident output to the resident input whose memory it replaces.
	Update map[int]int
	// Specs fixes how some inputs are split over a mesh.
	Specs map[int]mesh.Spec
	// Like maps an output to the input whose split it takes, if it is resident.
	Like map[int]int
	// Version changes whenever a Steady input, as it was last bound, may have. Nil means that none does.
	Version func(input int) uint64

	outputSpecs map[int]mesh.Spec
}

// Compiled is a graph's plan, for the input values that its guards accept.
type Compiled struct {
	*passes.Result
	Source *graph.Graph // before the passes
	// On a mesh, Plan and Sharding are those of the first rank in this process.
	Plan     *plan.Plan
	Sharding *shard.Result // nil without a mesh
	Choices  []string      // what runs in FP8, and why the rest does not
	// Fallible is set if a run may fail, or be repeated, after it has written outputs.
	// An output that is added to then reads the old sum from a Prior parameter.
	Fallible bool

	settings        *Settings
	inputs, outputs int
	add             []int
	watched         []*graph.Node
	own             map[Role][]byte // the host parameters that are not the caller's
	fitted          *fitted         // nil unless the range of FP16 is watched
	program         *ranks.Program  // nil without a mesh
	executable      target.Executable
	params          []*plan.Buffer // what args are for
	sources         []source
	args            []target.Arg
	kept            kept
	cleanup         runtime.Cleanup // frees what Load made, if the plan is dropped
}

// Compile plans g. value gives an input's current value, if it has one.
func Compile(g *graph.Graph, s *Settings, sig Signature, value func(input int) (graph.Tensor, bool)) (_ *Compiled, err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("a fault in the compiler, which WithoutRule may avoid: %v\n%s", r, debug.Stack())
		}
	}()
	c := &Compiled{Source: g, settings: s, add: sig.Add, own: map[Role][]byte{}, kept: kept{version: sig.Version}}
	if g, err = s.markSeeds(g); err != nil {
		return nil, err
	}
	if err := c.optimize(g, passes.Options{Without: s.Without, Value: value}, sig.Inputs); err != nil {
		return nil, err
	}
	c.outputs = len(c.Graph.Outputs)
	if g, err = c.watch(c.Graph); err != nil {
		return nil, err
	}
	if s.fitsRange() {
		if g, sig, err = c.scale(g, sig); err != nil {
			return nil, err
		}
	}
	c.Fallible = len(c.own) > 0 || slices.ContainsFunc(g.Nodes, mayFail)
	if err := c.plan(g, sig); err != nil {
		return nil, err
	}
	return c, nil
}

func mayFail(n *graph.Node) bool {
	return n.Op == graph.Gather || n.Op == graph.Scatter || n.Op == graph.Overwrite || n.Op == graph.Host
}

func (c *Compiled) plan(g *graph.Graph, sig Signature) (err error) {
	start := time.Now()
	if c.inputs = len(g.Inputs); c.settings.Mesh == nil {
		c.Plan, err = c.lower(g, sig)
	} else {
		err = c.partition(g, sig)
	}
	if err != nil {
		return err
	}
	slog.Debug("fusegraph: planned", "steps", len(c.Plan.Steps), "arena_bytes", c.Plan.ArenaBytes, "guards", len(c.Guards), "took", time.Since(start))
	return nil
}

// lower plans one device's graph.
func (c *Compiled) lower(g *graph.Graph, sig Signature) (*plan.Plan, error) {
	g, err := c.accumulate(g)
	if err != nil {
		return nil, err
	}
	s := c.settings
	opts := plan.Options{Target: s.Target, Storage: s.Storage, TF32: s.TF32, Promote: s.promote(), Deterministic: s.Deterministic, InPlace: map[int]int{}}
	opts.Inputs, opts.Outputs = padded(sig.Inputs, len(g.Inputs)), padded(sig.Outputs, len(g.Outputs))
	maps.Copy(opts.InPlace, sig.Update)
	for i, output := range sig.Add {
		opts.Outputs[output].Exact = true
		if opts.Inputs[c.inputs+i] = opts.Outputs[output]; !c.Fallible {
			opts.InPlace[output] = c.inputs + i
		}
	}
	return lower.Lower(g, opts)
}

// padded returns a copy of params with n entries.
func padded(params []plan.Param, n int) []plan.Param {
	all := make([]plan.Param, n)
	copy(all, params)
	return all
}

// accumulate adds an input for each output that accumulates.
func (c *Compiled) accumulate(g *graph.Graph) (*graph.Graph, error) {
	if len(c.add) == 0 {
		return g, nil
	}
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		outputs := b.Inline(g, b.InputsLike(g), nil)
		for _, i := range c.add {
			outputs[i] = b.Op(graph.Add, b.Input(outputs[i].Type), outputs[i])
		}
		return outputs
	})
}

// Role says which input or output a parameter of the plan stands for.
type Role struct {
	Output bool
	Index  int
	Prior  bool // it is what the output held before the run
}

// Load readies the plan on the device, once.
func (c *Compiled) Load() error {
	if c.executable == nil {
		if card, ok := c.settings.Device.(gpu.Device); ok && c.settings.Tuning != nil {
			if err := card.Tune(c.Plan, c.settings.Tuning); err != nil {
				return err
			}
		}
		start := time.Now()
		if err := c.kept.load(c, func() (err error) {
			if c.program == nil {
				c.executable, err = c.settings.Device.Compile(c.Plan)
			} else {
				c.executable, err = c.settings.World.Load(c.program)
			}
			return err
		}); err != nil {
			return errors.Join(err, c.Close())
		}
		slog.Debug("fusegraph: loaded a plan", "device", c.settings.Device.Name(), "took", time.Since(start))
		if c.program == nil { // closing a mesh's takes all its ranks
			left := &Compiled{executable: c.executable, kept: kept{memory: c.kept.memory, preparations: c.kept.preparations}}
			c.cleanup = runtime.AddCleanup(c, func(left *Compiled) { go left.abandon() }, left)
		}
		c.params = c.Params()
		c.args, c.sources = make([]target.Arg, len(c.params)), make([]source, len(c.params))
		for i, b := range c.params {
			c.sources[i] = c.sourceOf(b)
		}
	}
	return nil
}

// source is where a parameter comes from: the plan's own memory, or else the Binder.
type source struct {
	kept target.Memory
	role Role
}

func (c *Compiled) sourceOf(b *plan.Buffer) source {
	switch {
	case b.Class == plan.Output:
		return source{role: Role{Output: true, Index: b.Index}}
	case c.kept.memory[b.Index] != nil:
		return source{kept: c.kept.memory[b.Index]}
	case b.Index >= c.inputs:
		return source{role: Role{Output: true, Index: c.add[b.Index-c.inputs], Prior: b.Class == plan.Input}}
	}
	return source{role: Role{Index: b.Index}}
}

// Binder supplies each parameter that a plan uses.
type Binder func(Role, *plan.Buffer) (target.Arg, error)

// Run executes the plan.
func (c *Compiled) Run(bind Binder, random philox.State) error {
	return c.call(bind, random, func() error { return c.executable.Run(c.args, random) })
}

// Profile is Run, and times each step.
func (c *Compiled) Profile(bind Binder, random philox.State) (laps []target.Lap, err error) {
	err = c.call(bind, random, func() (err error) {
		laps, err = c.executable.Profile(c.args, random)
		return err
	})
	return laps, err
}

func (c *Compiled) call(bind Binder, random philox.State, execute func() error) error {
	if err := c.Load(); err != nil {
		return err
	}
	defer clear(c.args) // hold on to nothing of the caller's
	if len(c.own) > 0 {
		bind = c.withOwn(bind)
	}
	var err error
	for i, b := range c.params {
		if s := &c.sources[i]; s.kept != nil {
			c.args[i].Memory = s.kept
		} else if c.args[i], err = bind(s.role, b); err != nil {
			return err
		}
	}
	if err := c.kept.prepare(bind); err != nil {
		return err
	}
	if c.fitted == nil {
		err = execute()
	} else {
		err = c.fit(bind, random, execute)
	}
	if err != nil {
		return err
	}
	return c.checkFlags()
}

func (c *Compiled) withOwn(bind Binder) Binder {
	return func(r Role, b *plan.Buffer) (target.Arg, error) {
		if data, ok := c.own[r]; ok {
			return target.Arg{Host: data}, nil
		}
		return bind(r, b)
	}
}

func (c *Compiled) abandon() {
	if err := c.Close(); err != nil {
		slog.Error("fusegraph: closing a plan that was dropped", "error", err)
	}
}

// Close frees what Load made.
func (c *Compiled) Close() error {
	c.cleanup.Stop()
	c.cleanup = runtime.Cleanup{}
	err := errors.Join(c.fitted.close(), c.kept.close())
	if c.executable == nil {
		return err
	}
	defer func() { c.executable = nil }()
	return errors.Join(err, c.executable.Close())
}
