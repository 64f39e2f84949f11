package shard

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// localShard is this rank's shard of a value, under one spec.
type localShard struct {
	*graph.Value
	spec mesh.Spec
}

// emitter builds one rank's graph. Every choice that it makes is the same on all
// ranks, so they have the same collectives in the same order; only offsets differ.
type emitter struct {
	mover
	*propagation
	shards   map[*graph.Value][]localShard // the first is as it was computed
	partials map[*graph.Value]partial
	carried  map[*graph.Value]bool                           // was computed from a partial, so it cannot be rebuilt
	scored   map[*graph.Value]bool                           // depends on a Score, so only an attention can build it
	need     func(x *graph.Value, from, to mesh.Spec) string // says why an operand is gathered
	halos    map[haloKey]*graph.Value
}

func newEmitter(m mover, l *propagation) *emitter {
	return &emitter{
		mover: m, propagation: l,
		shards: make(map[*graph.Value][]localShard, len(l.Nodes)), partials: map[*graph.Value]partial{},
		carried: map[*graph.Value]bool{}, scored: map[*graph.Value]bool{}, halos: map[haloKey]*graph.Value{},
	}
}

func (e *emitter) emit() []*graph.Value {
	g := e.propagation.Graph
	for _, v := range g.Inputs {
		e.Names = v.Node.Names
		spec := e.of(v).spec
		e.shards[v] = []localShard{{e.Input(e.localType(v.Type, spec)), spec}}
	}
	for i, s := range e.sites {
		e.Names, e.need = s.Names, e.needOf(s)
		rows, indexes := s.indexed()
		switch sp := e.splits[i]; {
		case s.Op == graph.Score || s.Op.Class() == graph.Elementwise && slices.ContainsFunc(s.In, func(v *graph.Value) bool { return e.scored[v] }):
			e.scored[s.Out[0]] = true
		case e.carry(s, sp), rebuilt(s.Node):
		case s.Op.Has(graph.Attends) && s.rule != nil:
			e.attention(s, sp)
		case indexes && sp.on(rows.Label) != 0:
			e.lookUp(s, sp, rows)
		default:
			e.define(s, sp, e.apply(s, sp, e.operands(s, sp))...)
		}
	}
	e.need = func(x *graph.Value, from, to mesh.Spec) string { return e.mismatch("an output is wanted", x, from, to) }
	outputs := make([]*graph.Value, len(g.Outputs))
	for i, v := range g.Outputs {
		e.Names = v.Node.Names
		outputs[i] = e.get(v, e.output(i))
	}
	return outputs
}

func (e *emitter) mismatch(who string, x *graph.Value, from, to mesh.Spec) string {
	return fmt.Sprintf("%v is %s, and %s as %s", x.Type, e.Mesh.Format(from, x.Shape), who, e.Mesh.Format(to, x.Shape))
}

func (e *emitter) needOf(s site) func(x *graph.Value, from, to mesh.Spec) string {
	return func(x *graph.Value, from, to mesh.Spec) string {
		if s.Op == graph.Host {
			return fmt.Sprintf("host op %q has no sharding rule", s.Host.Name())
		}
		if s.rule == nil {
			return fmt.Sprintf("%s has no sharding rule", s.Op)
		}
		return e.mismatch(describe(s.Node)+" needs it", x, from, to)
	}
}

func describe(n *graph.Node) string {
	if n.Origin != "" && n.Origin != n.Op {
		return fmt.Sprintf("%s of %s", n.Op, n.Origin)
	}
	return string(n.Op)
}

func (e *emitter) operands(s site, sp split) []*graph.Value {
	in := make([]*graph.Value, len(s.In))
	for i, v := range s.In {
		in[i] = e.get(v, sp.spec(s.in(i)))
	}
	return in
}

// apply runs a node on shards.
func (e *emitter) apply(s site, sp split, in []*graph.Value) []*graph.Value {
	a, result := *s.Attrs, s.Out[0]
	local := e.localType(result.Type, sp.spec(s.out(0)))
	if a.Type.DType != 0 && s.rule != nil {
		a.Type = local
	}
	if s.Op == graph.Slice || s.Op == graph.Pad { // both keep whole periods, and every period shrinks alike
		a.Start = slices.Clone(a.Start)
		for axis, step := range a.Step {
			a.Start[axis] = a.Start[axis]/step/(result.Shape[axis]/local.Shape[axis])*step + a.Start[axis]%step
		}
	}
	return e.like(s.Node, a, in...)
}

// like adds a node with the op of n that comes from where n does.
func (e *emitter) like(n *graph.Node, a graph.Attrs, in ...*graph.Value) []*graph.Value {
	defer func(names []string) { e.Names = names }(e.Names)
	e.Names = n.Names
	local := e.Builder.Node(n.Op, a, in...)
	if local.Origin == "" {
		local.Origin = n.Origin
	}
	return local.Out
}

// define records the shards of a node's results.
func (e *emitter) define(s site, sp split, out ...*graph.Value) {
	for k, v := range s.Out {
		e.settle(v, partial{localShard: localShard{out[k], sp.spec(s.out(k))}, axes: sp.partial(s.out(k)), max: s.rule != nil && s.rule.Max, from: s.Node})
	}
}

// get returns this rank's shard of v under any spec.
func (e *emitter) get(v *graph.Value, spec mesh.Spec) *graph.Value {
	if p, ok := e.partials[v]; ok {
		e.resolve(v, p)
	}
	known := e.shards[v]
	if i := slices.IndexFunc(known, func(p localShard) bool { return p.spec == spec }); i >= 0 {
		return known[i].Value
	}
	var x *graph.Value
	switch i := slices.IndexFunc(known, func(p localShard) bool { return refines(spec, p.spec) }); {
	case v.Node.Op.Class() == graph.Source && v.Node.Op != graph.Input:
		x = e.source(v, spec)
	case rebuilt(v.Node) && !e.carried[v]:
		x = e.rebuild(v, spec)
	case i >= 0:
		x = e.cut(known[i].Value, v.Shape, known[i].spec, spec)
	default:
		x = e.move(v, known[0], spec)
	}
	e.shards[v] = append(e.shards[v], localShard{x, spec})
	return x
}

// move gathers a value. What it can cut first, it need not send.
func (e *emitter) move(v *graph.Value, from localShard, to mesh.Spec) *graph.Value {
	fine := merged(e.Mesh, from.spec, to, v.Shape)
	if coarse := common(fine, to); coarse != to {
		return e.cut(e.get(v, coarse), v.Shape, coarse, to)
	}
	return e.gather(e.cut(from.Value, v.Shape, from.spec, fine), v.Shape, fine, to, e.need(v, from.spec, to))
}

func (e *emitter) rebuild(v *graph.Value, spec mesh.Spec) *graph.Value {
	s := e.sites[e.siteOf[v.Node]]
	sp := s.giving(e.Mesh, spec)
	if coarse := sp.spec(s.out(0)); coarse != spec {
		return e.cut(e.get(v, coarse), v.Shape, coarse, spec)
	}
	if x := s.In[0]; s.Op == graph.Reshape && e.of(x).spec != e.of(v).spec {
		defer func(need func(*graph.Value, mesh.Spec, mesh.Spec) string) { e.need = need }(e.need)
		e.need = func(*graph.Value, mesh.Spec, mesh.Spec) string {
			return fmt.Sprintf("%v is %s, and a reshape to %v cuts across its shards", x.Type, e.Mesh.Format(e.of(x).spec, x.Shape), v.Shape)
		}
	}
	return e.apply(s, sp, e.operands(s, sp))[0]
}

// source makes the shard of a value that has no operands. A random op stays a view
// of the whole, which lowering turns into strides: so its element numbers are global.
func (e *emitter) source(v *graph.Value, spec mesh.Spec) *graph.Value {
	n, a := v.Node, *v.Node.Attrs
	if spec == (mesh.Spec{}) || n.Op != graph.Fill && n.Op != graph.Const {
		return e.cut(e.like(n, a)[0], v.Shape, mesh.Spec{}, spec)
	}
	if a.Type = e.localType(v.Type, spec); n.Op == graph.Const {
		a.Data = mem.Alloc(a.Type.Len() * v.DType.Size())
		e.Mesh.Cut(a.Data, n.Data, spec, e.rank, v.DType.Size())
	}
	return e.like(n, a)[0]
}
