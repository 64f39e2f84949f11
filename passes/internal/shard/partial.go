package shard

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// partial is a shard that has yet to be reduced over some mesh axes. It is carried
// through linear ops, so that a sum of such terms takes one collective.
type partial struct {
	localShard
	axes axisSet
	max  bool
	from *graph.Node // the first node to leave it partial
	// addends are finished values to add after the reduction, each with the node that added it.
	addends []addend
}

type addend struct {
	value *graph.Value
	by    *graph.Node
}

// settle records the shard of v. Unless its one user can carry it, a partial one is
// reduced at once: a gradient's collective then starts while the backward pass goes on.
func (e *emitter) settle(v *graph.Value, p partial) {
	switch f := e.of(v); {
	case p.axes == 0:
		e.shards[v] = []localShard{p.localShard}
	case f.uses == 0:
	case f.uses == 1 && f.user != nil && e.linear(f.user, p):
		e.partials[v] = p
	default:
		e.resolve(v, p)
	}
}

// linear reports whether n gives the same whether the reduction of p comes before it or after.
func (e *emitter) linear(n *graph.Node, p partial) bool {
	if len(p.addends) > 0 {
		return n.Op == graph.Add
	}
	switch n.Op {
	case graph.Reshape, graph.Transpose, graph.Slice, graph.Concat:
		return true
	case graph.ReduceMax:
		return p.max
	case graph.Add, graph.Sub, graph.Neg, graph.ReduceSum:
		return !p.max
	case graph.Mul, graph.Div:
		factor, scaled := n.In[1].Uniform() // with 0 or an infinity, parts could be NaN where their sum is not
		return scaled && !p.max && factor != 0 && !math.IsInf(factor, 0) && (n.Op == graph.Mul || n.Out[0].DType.IsFloat())
	case graph.Pad: // padding is worth sending only to join a sum
		user := e.of(n.Out[0]).user
		return n.Value == 0 && !p.max && user != nil && user.Op == graph.Add
	default:
		return false
	}
}

// carry runs a node on partial operands, if it has some and they suit it.
func (e *emitter) carry(s site, sp split) bool {
	first := slices.IndexFunc(s.In, func(v *graph.Value) bool { return e.partials[v].axes != 0 })
	if first < 0 {
		return false
	}
	result := e.partials[s.In[first]]
	// A finished value is also a partial maximum, so any maxima can be joined and sent as one.
	joinsMaxima := result.max && s.Op == graph.Concat
	for _, v := range s.In {
		if joinsMaxima {
			result.axes |= e.partials[v].axes
		}
	}
	sp, result.addends = sp.without(result.axes), nil
	for i, v := range s.In {
		_, uniform := v.Uniform()
		switch p, ok := e.partials[v]; {
		case ok && (p.axes != result.axes && !joinsMaxima || p.max != result.max || !refines(sp.spec(s.in(i)), p.spec)):
			return false
		case !ok && s.Op != graph.Add && !joinsMaxima && (!uniform || s.Op != graph.Mul && s.Op != graph.Div):
			return false
		}
	}
	var in []*graph.Value
	for i, v := range s.In {
		switch p, ok := e.partials[v]; {
		case ok:
			in = append(in, e.cut(p.Value, v.Shape, p.spec, sp.spec(s.in(i))))
			if len(p.addends) > len(result.addends) { // extend the longer list, so that a chain takes linear time
				p.addends, result.addends = result.addends, p.addends
			}
			result.addends = append(result.addends, p.addends...)
			delete(e.partials, v)
		case s.Op != graph.Add:
			in = append(in, e.get(v, sp.spec(s.in(i))))
		default:
			result.addends = append(result.addends, addend{v, s.Node})
		}
	}
	if result.Value = in[0]; len(in) == len(s.In) {
		result.Value = e.apply(s, sp, in)[0]
	}
	result.spec, result.axes = sp.spec(s.out(0)), result.axes|sp.partial(s.out(0))
	e.carried[s.Out[0]] = true
	e.settle(s.Out[0], result)
	return true
}

// resolve reduces a partial value: by a reduce-scatter on the mesh axes that split it, and an all-reduce on the rest.
func (e *emitter) resolve(v *graph.Value, p partial) {
	delete(e.partials, v)
	defer func(names []string) { e.Names = names }(e.Names)
	e.Names = p.from.Names
	verb := "sums over"
	if p.max {
		verb = "takes the maximum over"
	}
	cause := fmt.Sprintf("%s %s a sharded axis", describe(p.from), verb)

	target := merged(e.Mesh, p.spec, e.of(v).spec, v.Shape)
	before, left := target, p.axes
	for _, a := range p.axes.list() {
		if before[a] = (mesh.Stripe{}); target[a].Stride != 0 && !p.max {
			left &^= 1 << a
		}
	}
	x := e.cut(p.Value, v.Shape, p.spec, before)
	if left != p.axes {
		x, before = e.scatter(x, v.Shape, before, target, cause), target
	}
	if left != 0 {
		x = e.collective(graph.AllReduce, x, left.list(), graph.Comm{Max: p.max}, cause)
	}
	x = e.cut(x, v.Shape, before, target)
	for _, a := range p.addends {
		x = e.like(a.by, graph.Attrs{}, x, e.get(a.value, target))[0]
	}
	e.shards[v] = []localShard{{x, target}}
}
