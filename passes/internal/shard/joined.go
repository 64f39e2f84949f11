package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// parting is a value that slices cut into parts along one axis, as they do a joined QKV or gate.
type parting struct {
	value *graph.Value
	axis  int
	parts []*graph.Value // in order
}

// cutAxis returns the one axis of which a Slice takes a run, or -1.
func cutAxis(n *graph.Node) int {
	cut := -1
	for axis, size := range n.In[0].Shape {
		if shorter := n.Out[0].Shape[axis] < size; n.Step[axis] != 1 || shorter && cut >= 0 {
			return -1
		} else if shorter {
			cut = axis
		}
	}
	return cut
}

func findPartings(g *graph.Graph) []*parting {
	var all []*parting
	of := map[*graph.Value]*parting{}
	for _, n := range g.Nodes {
		if n.Op != graph.Slice || cutAxis(n) < 0 {
			continue
		}
		p := of[n.In[0]]
		if p == nil {
			p = &parting{value: n.In[0], axis: cutAxis(n)}
			of[p.value], all = p, append(all, p)
		}
		if p.axis == cutAxis(n) {
			p.parts = append(p.parts, n.Out[0])
		}
	}
	return slices.DeleteFunc(all, func(p *parting) bool {
		slices.SortStableFunc(p.parts, func(x, y *graph.Value) int { return x.Node.Start[p.axis] - y.Node.Start[p.axis] })
		next := 0
		for _, part := range p.parts {
			if part.Node.Start[p.axis] != next {
				return true
			}
			next += part.Shape[p.axis]
		}
		return next != p.value.Shape[p.axis]
	})
}

// joining is the rule of the Concat that would undo the parting.
func (p *parting) joining() *mesh.Rule {
	return (&graph.Node{Op: graph.Concat, Attrs: &graph.Attrs{Axes: []int{p.axis}}, In: p.parts, Out: []*graph.Value{p.value}}).Sharding()
}

// addRules gives each slice its side of the joining rule. Its own does not know of the others.
func (p *parting) addRules(rules map[*graph.Node]*mesh.Rule) {
	joining := p.joining()
	for i, part := range p.parts {
		rules[part.Node] = &mesh.Rule{In: joining.Out, Out: joining.In[i : i+1]}
	}
}

// interleave finds the given weights whose matmul is cut into parts along an axis that a mesh axis splits
// into runs. It deals each part of those weights out among the ranks instead, so that a gate stays
// with its value and a head with its keys. It reports whether it changed any.
func (l *propagation) interleave(partings []*parting) (changed bool) {
	m := l.opts.Mesh
	for a := range m {
		seen := map[*graph.Value]bool{}
		for _, p := range partings {
			stripe := l.of(p.value).spec[a]
			if stripe != (mesh.Stripe{Stride: p.value.Shape[p.axis:].Len() / m[a].Size}) || !l.cutsColumns(p, a) {
				continue
			}
			sizes := make([]int, len(p.parts))
			for i, part := range p.parts {
				sizes[i] = part.Shape[p.axis]
			}
			if layout.GCD(sizes...)%m[a].Size != 0 {
				continue
			}
			for _, input := range l.origins(p.value, a, seen) {
				f := l.of(input)
				spec := f.spec
				if spec[a].Ratio = mesh.RatioOf(sizes); slices.Max(sizes) == slices.Min(sizes) && spec[a].Stride%len(sizes) == 0 {
					spec[a].Stride /= len(sizes)
				}
				if spec != f.spec && m.Fits(spec, input.Shape) {
					f.spec, changed = spec, true
				}
			}
		}
	}
	return changed
}

// cutsColumns reports whether a parting cuts a matmul's columns, perhaps after its bias, or its right operand.
// Data is left alone: a rank may have filled only the run of it that the user's spec names.
func (l *propagation) cutsColumns(p *parting, axis int) bool {
	const reach = 4
	var computed func(v *graph.Value, depth int) bool
	computed = func(v *graph.Value, depth int) bool {
		n := v.Node
		if n.Op == graph.MatMul {
			i := l.siteOf[n]
			return l.splits[i][axis].step != 0 && !has(l.sites[i].in(0), l.splits[i][axis].label)
		}
		return depth > 0 && (rebuilt(n) || n.Op == graph.Add) && !slices.ContainsFunc(n.In, func(v *graph.Value) bool { return l.of(v).fixed }) &&
			slices.ContainsFunc(n.In, func(v *graph.Value) bool { return computed(v, depth-1) })
	}
	return computed(p.value, reach) || l.of(p.parts[0]).weight
}

// origins lists the inputs from which v has its stripe on a mesh axis, but for those that were seen before.
func (l *propagation) origins(v *graph.Value, axis int, seen map[*graph.Value]bool) (inputs []*graph.Value) {
	for todo := []*graph.Value{v}; len(todo) > 0; {
		v, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if seen[v] {
			continue
		}
		if seen[v] = true; v.Node.Op == graph.Input {
			inputs = append(inputs, v)
			continue
		}
		i := l.siteOf[v.Node]
		s, sp := l.sites[i], l.splits[i]
		for k, operand := range s.In {
			if stripe := sp.spec(s.in(k))[axis]; stripe.Stride != 0 && stripe == l.of(operand).spec[axis] && !s.reduces(sp[axis].label) {
				todo = append(todo, operand)
			}
		}
	}
	return inputs
}
