package shard

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// maxRounds bounds the backward sweeps, which keeps the time linear. Any choice of specs is right, so stopping early is safe.
const maxRounds = 4

// unsplit, in a wish, says that a mesh axis must not split the value.
var unsplit = mesh.Stripe{Stride: -1}

// fact is what is known of one value.
type fact struct {
	spec mesh.Spec
	// wish holds, for each mesh axis, the stripe that all users who care agree on, or unsplit; none if none cares.
	wish   mesh.Spec
	fixed  bool // the spec was given, to this input or to the one that this is a view of
	weight bool // a matmul has it as its right operand, perhaps through views or quantization
	bulk   int  // the elements that gathering it would move
	uses   int
	user   *graph.Node // the last one; nil if it is an output
}

// propagation holds the spec of every value, and the split of every node.
//
// A forward sweep splits each node as its operands suggest. A backward sweep
// splits a value further if all its users want that, so it never causes a gather.
type propagation struct {
	*graph.Graph
	opts   Options
	facts  map[*graph.Value]*fact
	sites  []site
	splits []split
	siteOf map[*graph.Node]int
	// yields holds, for each mesh axis, one more than the operand of a matmul that is
	// gathered when the two clash on that axis. The first conflict decides it: an axis that
	// splits a weight along its sum only stores weights, and another gathers activations.
	yields [mesh.MaxAxes]int
}

func (l *propagation) of(v *graph.Value) *fact {
	f := l.facts[v]
	if f == nil {
		f = &fact{bulk: v.Len()}
		l.facts[v] = f
	}
	return f
}

// rebuilt reports whether a node costs nothing, so that each user can have it in the spec that suits it.
// Its operands move instead: they are no larger, and are shared with other views.
func rebuilt(n *graph.Node) bool {
	return n.Op == graph.Reshape || n.Op == graph.Transpose || n.Op == graph.Broadcast || n.Op == graph.Dequantize ||
		n.Op.Class() == graph.Source && n.Op != graph.Input
}

// newPropagation gathers all that does not change from sweep to sweep.
func newPropagation(g *graph.Graph, opts Options, partings []*parting) *propagation {
	l := &propagation{
		Graph: g, opts: opts, splits: make([]split, len(g.Nodes)),
		facts: make(map[*graph.Value]*fact, len(g.Nodes)), siteOf: make(map[*graph.Node]int, len(g.Nodes)),
	}
	rules := map[*graph.Node]*mesh.Rule{}
	for _, p := range partings {
		p.addRules(rules)
	}
	for i, spec := range opts.Inputs {
		f := l.of(g.Inputs[i])
		f.spec, f.fixed = spec, true
	}
	for i, n := range g.Nodes {
		l.sites, l.siteOf[n] = append(l.sites, site{Node: n, rule: cmp.Or(rules[n], n.Sharding())}), i
		for _, v := range n.In {
			f := l.of(v)
			f.uses, f.user = f.uses+1, n
		}
		if rebuilt(n) && len(n.In) > 0 {
			from, f := l.of(n.In[0]), l.of(n.Out[0])
			f.bulk, f.fixed = from.bulk, from.fixed && n.Op != graph.Broadcast
		}
	}
	for _, n := range slices.Backward(g.Nodes) {
		if n.Op == graph.MatMul {
			l.of(n.In[1]).weight = true
		} else if (rebuilt(n) || n.Op == graph.Quantize) && len(n.In) > 0 && l.of(n.Out[0]).weight {
			l.of(n.In[0]).weight = true
		}
	}
	for _, v := range g.Outputs {
		f := l.of(v)
		f.uses, f.user = f.uses+1, nil
	}
	return l
}

func propagate(g *graph.Graph, opts Options) (*propagation, error) {
	partings := findPartings(g)
	l := newPropagation(g, opts, partings)
	if l.forward(); l.interleave(partings) {
		for v, f := range l.facts {
			if v.Node.Op != graph.Input {
				f.spec = mesh.Spec{}
			}
		}
		clear(l.yields[:])
		l.forward()
	}
	for round := 0; round < maxRounds && l.backward(); round++ {
		l.forward()
	}
	return l, l.check()
}

// output is the spec in which an output is delivered.
func (l *propagation) output(i int) mesh.Spec {
	if input, ok := l.opts.Like[i]; ok {
		return l.of(l.Inputs[input]).spec
	}
	if spec, ok := l.opts.Outputs[i]; ok {
		return spec
	}
	return l.of(l.Outputs[i]).spec
}

// merged adds to spec the stripes of more on the mesh axes that it leaves free, as far as the shape allows.
func merged(m mesh.Mesh, spec, more mesh.Spec, shape graph.Shape) mesh.Spec {
	for a, stripe := range more[:len(m)] {
		if spec[a].Stride == 0 && stripe.Stride > 0 {
			tried := spec
			if tried[a] = stripe; m.Fits(tried, shape) {
				spec = tried
			}
		}
	}
	return spec
}

func (l *propagation) forward() {
	for i, s := range l.sites {
		if s.Op.Has(graph.Attends) && s.rule != nil && s.only == (share{}) {
			if sh, ok := s.sharesKVHeads(l.opts.Mesh, l.of(s.In[0]).spec); ok {
				s = s.withWholeKVHeads(sh)
				l.sites[i] = s
			}
		}
		results := make([]mesh.Spec, len(s.Out))
		for k, v := range s.Out {
			if !rebuilt(s.Node) {
				results[k] = l.of(v).spec
			}
		}
		l.splits[i] = l.choose(s, results)
		for k, v := range s.Out {
			// A reduction still owes its result the stripes that the users asked for.
			var scattered mesh.Spec
			for _, a := range l.splits[i].partial(s.out(k)).list() {
				scattered[a] = results[k][a]
			}
			l.of(v).spec = merged(l.opts.Mesh, l.splits[i].spec(s.out(k)), scattered, v.Shape)
		}
	}
}

func (f *fact) want(wish mesh.Spec) {
	for a, stripe := range wish {
		if f.wish[a].Stride == 0 {
			f.wish[a] = stripe
		} else if stripe.Stride != 0 && stripe != f.wish[a] {
			f.wish[a] = unsplit
		}
	}
}

// backward reports whether it split anything further.
func (l *propagation) backward() (changed bool) {
	for _, f := range l.facts {
		f.wish = mesh.Spec{}
	}
	for i, v := range l.Outputs {
		if input, ok := l.opts.Like[i]; ok {
			l.of(l.Inputs[input]).want(l.of(v).spec)
			l.of(v).want(l.output(i))
		} else {
			l.of(v).want(l.opts.Outputs[i])
		}
	}
	for _, s := range slices.Backward(l.sites) {
		changed = l.grant(s) || changed
	}
	for _, v := range l.Inputs {
		if f := l.of(v); !f.fixed {
			spec := merged(l.opts.Mesh, f.spec, f.wish, v.Shape)
			changed, f.spec = changed || spec != f.spec, spec
		}
	}
	return changed
}

// grant splits a node as the users of its results wish, and passes its own wishes on to its operands.
func (l *propagation) grant(s site) (changed bool) {
	m := l.opts.Mesh
	results := make([]mesh.Spec, len(s.Out))
	var barred axisSet
	for k, v := range s.Out {
		f := l.of(v)
		results[k] = merged(m, f.spec, f.wish, v.Shape)
		for a, stripe := range f.wish {
			if stripe.Stride != 0 && v.Len() > 1 || s.rule == nil {
				barred |= 1 << a
			}
		}
	}
	sp := l.choose(s, results)
	for k, v := range s.Out {
		f, given, partial := l.of(v), sp.spec(s.out(k)), sp.partial(s.out(k))
		for a := range m {
			if results[k][a] != given[a] && !partial.has(a) {
				results[k][a] = f.spec[a]
			}
		}
		if !rebuilt(s.Node) {
			changed, f.spec = changed || f.spec != results[k], results[k]
		}
	}
	for i, v := range s.In {
		wish := sp.spec(s.in(i))
		for a := range m {
			if wish[a].Stride == 0 && (barred.has(a) || sp[a].step != 0) {
				wish[a] = unsplit
			}
		}
		l.of(v).want(wish)
	}
	return changed
}

// check returns an error for the first node whose rule refuses the spec of its operand.
func (l *propagation) check() error {
	for i, s := range l.sites {
		if s.rule == nil || s.rule.Refusal == "" {
			continue
		}
		x := s.In[0]
		if spec := l.of(x).spec; !refines(l.splits[i].spec(s.in(0)), spec) {
			m := l.opts.Mesh
			return fmt.Errorf("node %q: %v sharded as %s leaves each rank %v: %s", s.Names, x.Type, m.Format(spec, x.Shape), graph.Shape(m.Local(spec, x.Shape)), s.rule.Refusal)
		}
	}
	return nil
}

// refines reports whether each shard of fine lies within the same rank's shard of coarse.
func refines(fine, coarse mesh.Spec) bool { return common(fine, coarse) == coarse }

// common keeps the stripes that two specs share.
func common(x, y mesh.Spec) mesh.Spec {
	for a := range x {
		if x[a] != y[a] {
			x[a] = mesh.Stripe{}
		}
	}
	return x
}
