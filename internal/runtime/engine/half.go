package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/half"
	"github.com/fusegraph/fusegraph/passes/shard"
)

// fitted keeps the runs of a plan within FP16's range.
type fitted struct {
	*half.Program
	search   *half.Search // nil without a backward pass
	factors  [2]float32   // the scale and its inverse
	readings []float32
	damage   []int // by forward reading

	// The graph and its signature without the scale, and their plan in float32, once a run has needed it.
	plain     *graph.Graph
	sig       Signature
	reference *half.Reference
	wide      *Compiled
	warned    bool
}

func (s *Settings) fitsRange() bool { return s.FitRange && s.Storage == graph.F16 }

// markSeeds leaves g with the marks that scale needs, or with none, since they stand in the way of rewrites.
func (s *Settings) markSeeds(g *graph.Graph) (*graph.Graph, error) {
	if s.fitsRange() {
		return half.MarkSeeds(g)
	}
	return graph.Expand(g, func(n *graph.Node) bool { return n.Op != graph.Seed })
}

// scale returns g with its loss scaled and its magnitudes read, and the signature of that.
func (c *Compiled) scale(g *graph.Graph, sig Signature) (*graph.Graph, Signature, error) {
	// What overflows into a cache shows in the results that read it.
	p, err := half.Scale(g, func(output int) bool { _, inPlace := sig.Update[output]; return inPlace })
	if p == nil {
		return g, sig, err
	}
	f := &fitted{Program: p, plain: g, sig: sig, readings: make([]float32, p.Readings()), damage: make([]int, p.Forward())}
	c.fitted, c.Graph = f, p.Graph
	c.own[Role{Output: true, Index: len(g.Outputs)}] = mem.Bytes(f.readings)
	sig.Inputs, sig.Outputs = padded(sig.Inputs, len(p.Graph.Inputs)), padded(sig.Outputs, len(p.Graph.Outputs))
	sig.Outputs[len(g.Outputs)].Exact = true
	for _, i := range p.Unchecked {
		sig.Inputs[i].Exact = true
	}
	if !p.Scaled() {
		return p.Graph, sig, nil
	}
	f.search = half.NewSearch(p)
	for i := range f.factors {
		c.own[Role{Index: len(g.Inputs) + i}] = mem.Bytes(f.factors[i : i+1])
	}
	// True gradients, before they are scaled and afterwards, are too small for FP16.
	for _, i := range append(p.Seeds, len(g.Inputs)+1) {
		sig.Inputs[i].Exact = true
	}
	for i, backward := range p.Backward {
		sig.Outputs[i].Exact = sig.Outputs[i].Exact || backward
	}
	return p.Graph, sig, nil
}

// agree makes the readings of one rank's graph the largest of any rank's, so that all decide alike.
func (c *Compiled) agree(part *shard.Result) (*graph.Graph, error) {
	g, all := part.Graph, graph.Attrs{Comm: graph.Comm{Ranks: 1, Order: len(part.Collectives), Max: true}}
	for i, axis := range c.settings.Mesh {
		if axis.Size > 1 {
			all.Axes, all.Comm.Ranks = append(all.Axes, i), all.Comm.Ranks*axis.Size
		}
	}
	if c.fitted == nil || all.Axes == nil {
		return g, nil
	}
	last := len(g.Outputs) - 1
	part.Collectives = append(part.Collectives, shard.Collective{Op: graph.AllReduce, Axes: all.Axes, Type: g.Outputs[last].Type, Cause: "all ranks judge the range of FP16 alike"})
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		outputs := b.Inline(g, b.InputsLike(g), nil)
		outputs[last] = b.With(graph.AllReduce, all, outputs[last])
		return outputs
	})
}

// errDamaged ends the search for a scale, which cannot mend a forward pass.
var errDamaged = errors.New("a forward result is not finite")

// fit executes the plan until its results are sound, or fails.
func (c *Compiled) fit(bind Binder, random philox.State, execute func() error) error {
	f := c.fitted
	run := func(scale float32) ([]float32, error) {
		f.factors = [2]float32{scale, 1 / scale}
		if err := execute(); err != nil {
			return nil, err
		}
		if c.damaged() {
			return nil, errDamaged
		}
		return f.readings, nil
	}
	attempt := func() (sound bool, err error) {
		if f.search == nil {
			_, err = run(1)
			return true, err
		}
		if c.settings.Deterministic {
			f.search.Forget()
		}
		return f.search.Fit(run)
	}
	sound, err := attempt()
	switch {
	case errors.Is(err, errDamaged):
		readings, err := c.runWide(bind, random)
		if err != nil {
			return err
		}
		return f.reference.Blame(f.damage, readings)
	case err != nil || sound:
		return err
	case !f.warned:
		f.warned = true
		slog.Warn("fusegraph: no loss scale fits this run's gradients into FP16, so such runs are repeated in float32; BF16 would be faster")
	}
	_, err = c.runWide(bind, random)
	return err
}

// damaged ranks the forward results of the last execution, and reports whether any is not finite.
func (c *Compiled) damaged() bool {
	f := c.fitted
	for k := range f.damage {
		f.damage[k] = half.Damage(f.readings[k], false)
	}
	for k, output := range f.Checks {
		narrow := func(b *plan.Buffer) bool { return b.Class == plan.Output && b.Index == output && b.DType == graph.F16 }
		if half.Damage(f.readings[k], true) > 0 {
			f.damage[k] = half.Damage(f.readings[k], slices.ContainsFunc(c.params, narrow))
		}
	}
	return slices.ContainsFunc(f.damage, func(d int) bool { return d > 0 })
}

// runWide runs the graph in float32, which replaces the gradients, and returns the reference's readings.
func (c *Compiled) runWide(bind Binder, random philox.State) ([]float32, error) {
	f := c.fitted
	err := c.planWide()
	if err == nil {
		err = f.wide.Run(func(r Role, b *plan.Buffer) (target.Arg, error) {
			if r.Output {
				r.Index = f.reference.Outputs[r.Index]
			}
			return bind(r, b)
		}, random)
	}
	if err != nil {
		return nil, fmt.Errorf("repeating in float32 a run that FP16 may not hold, as BF16 would: %w", err)
	}
	return mem.As[float32](f.wide.own[Role{Output: true, Index: len(f.reference.Outputs)}]), nil
}

func (c *Compiled) planWide() (err error) {
	f := c.fitted
	if f.wide != nil {
		return nil
	}
	if f.reference, err = f.Reference(f.plain); err != nil {
		return err
	}
	g, s := f.reference.Graph, *c.settings
	s.Storage, s.TF32, s.Tuning = 0, true, nil
	sig := Signature{Inputs: padded(f.sig.Inputs, len(g.Inputs)), Specs: maps.Clone(f.sig.Specs), outputSpecs: map[int]mesh.Spec{}}
	outputs := padded(f.sig.Outputs, len(f.plain.Outputs))
	for i, output := range f.reference.Outputs {
		if sig.Outputs = append(sig.Outputs, outputs[output]); slices.Contains(c.add, output) {
			sig.Add = append(sig.Add, i)
		}
		if c.Sharding != nil {
			sig.outputSpecs[i] = c.Sharding.Outputs[output]
		}
	}
	if c.Sharding != nil {
		sig.Specs = maps.Collect(slices.All(c.Sharding.Inputs[:len(g.Inputs)]))
	}
	for i := range sig.Inputs {
		sig.Inputs[i].Invariant = false
	}
	last := len(g.Outputs) - 1
	wide := &Compiled{Result: &passes.Result{Graph: g}, settings: &s, add: sig.Add, Fallible: true, own: map[Role][]byte{
		{Output: true, Index: last}: mem.Alloc(g.Outputs[last].Len() * graph.F32.Size()),
	}}
	if err := wide.plan(g, sig); err != nil {
		return err
	}
	f.wide = wide
	return nil
}

func (f *fitted) close() error {
	if f == nil || f.wide == nil {
		return nil
	}
	return f.wide.Close()
}
