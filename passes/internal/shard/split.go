package shard

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// share says that a mesh axis divides a label, with a stride counted in steps of that label.
// The zero share divides nothing.
type share struct {
	label mesh.Label
	step  int
	ratio mesh.Ratio
}

// split says how one node's work is shared out, with a share for each mesh axis.
type split [mesh.MaxAxes]share

// axisSet has a bit for each mesh axis.
type axisSet uint8

func (s axisSet) has(axis int) bool { return s>>axis&1 != 0 }

func (s axisSet) list() []int {
	var axes []int
	for axis := range mesh.MaxAxes {
		if s.has(axis) {
			axes = append(axes, axis)
		}
	}
	return axes
}

func has(factors []mesh.Factor, label mesh.Label) bool {
	return slices.ContainsFunc(factors, func(f mesh.Factor) bool { return f.Label == label })
}

// stripe is the stripe that a share gives a tensor; none if that lacks the label.
func (sh share) stripe(factors []mesh.Factor) mesh.Stripe {
	stride := sh.step
	for i := len(factors) - 1; i >= 0 && stride != 0; i-- {
		if factors[i].Label == sh.label {
			return mesh.Stripe{Stride: stride, Ratio: cmp.Or(sh.ratio, factors[i].Ratio)}
		}
		stride *= factors[i].Size
	}
	return mesh.Stripe{}
}

// spec is the spec that a tensor has under s.
func (s split) spec(factors []mesh.Factor) (spec mesh.Spec) {
	for a, sh := range s {
		spec[a] = sh.stripe(factors)
	}
	return spec
}

// partial lists the mesh axes over which a result has yet to be reduced.
func (s split) partial(factors []mesh.Factor) (axes axisSet) {
	for a, sh := range s {
		if sh.step != 0 && !has(factors, sh.label) {
			axes |= 1 << a
		}
	}
	return axes
}

// on lists the mesh axes that divide a label.
func (s split) on(label mesh.Label) (axes axisSet) {
	for a, sh := range s {
		if sh.step != 0 && sh.label == label {
			axes |= 1 << a
		}
	}
	return axes
}

func (s split) without(axes axisSet) split {
	for _, a := range axes.list() {
		s[a] = share{}
	}
	return s
}

// site is a node with its rule, which is nil if the node needs whole operands.
type site struct {
	*graph.Node
	rule *mesh.Rule
	only share // if set, no other share may divide its label
}

func (s site) in(i int) []mesh.Factor {
	if s.rule == nil {
		return nil
	}
	return s.rule.In[i]
}

func (s site) out(i int) []mesh.Factor {
	if s.rule == nil {
		return nil
	}
	return s.rule.Out[i]
}

// reduces reports whether no result has the label.
func (s site) reduces(label mesh.Label) bool {
	return !slices.ContainsFunc(s.rule.Out, func(f []mesh.Factor) bool { return has(f, label) })
}

// locate returns the share by which a mesh axis gives a tensor the stripe, if there is one.
func locate(factors []mesh.Factor, size int, stripe mesh.Stripe) share {
	if stripe.Stride == 0 {
		return share{}
	}
	sizes := make([]int, len(factors))
	for i, f := range factors {
		if sh := (share{label: f.Label, step: f.Size / size}); f.Ratio != "" && f.Size%size == 0 && sh.stripe(factors) == stripe {
			return sh
		}
		sizes[i] = f.Size
	}
	if i, step := stripe.Locate(sizes, size); i >= 0 && factors[i].Label != mesh.Whole && factors[i].Ratio == "" {
		return share{factors[i].Label, step, stripe.Ratio}
	}
	return share{}
}

// take adds a share to sp, if the axis is free and every tensor's shape allows it.
func (s site) take(m mesh.Mesh, sp *split, axis int, sh share) bool {
	if sh.step == 0 || sp[axis].step != 0 {
		return false
	}
	// Attention and lookups compute with a rank's place in the whole, which a ratio would scramble.
	if rows, _ := s.indexed(); sh.ratio != "" && (s.Op.Has(graph.Attends) || sh.label == rows.Label) {
		return false
	}
	if sh.label == s.only.label && (sh != s.only || sh.step*m[axis].Size != s.In[0].Dim(headAxis)) {
		return false
	}
	tried := *sp
	tried[axis] = sh
	fit := func(values []*graph.Value, factors [][]mesh.Factor) bool {
		return slices.EqualFunc(values, factors, func(v *graph.Value, f []mesh.Factor) bool {
			spec := tried.spec(f)
			return m.Fits(spec, v.Shape) && (spec[axis].Stride == 0 || locate(f, m[axis].Size, spec[axis]) == sh)
		})
	}
	if !fit(s.In, s.rule.In) || !fit(s.Out, s.rule.Out) {
		return false
	}
	*sp = tried
	return true
}

// giving returns the split that comes closest to giving a node's only result the spec.
func (s site) giving(m mesh.Mesh, spec mesh.Spec) (sp split) {
	for _, a := range spec.Axes() {
		s.take(m, &sp, a, locate(s.out(0), m[a].Size, spec[a]))
	}
	return sp
}

// unbroken drops shares of the rule's Range, innermost first, until each rank has one range of it.
func (s site) unbroken(m mesh.Mesh, sp split) split {
	axes := sp.on(s.rule.Range).list()
	if axes == nil {
		return sp
	}
	slices.SortFunc(axes, func(a, b int) int { return sp[b].step - sp[a].step })
	first := s.in(0)
	left := first[slices.IndexFunc(first, func(f mesh.Factor) bool { return f.Label == s.rule.Range })].Size
	for _, a := range axes {
		if sp[a].step*m[a].Size == left {
			left = sp[a].step
		} else {
			sp[a] = share{}
		}
	}
	return sp
}
