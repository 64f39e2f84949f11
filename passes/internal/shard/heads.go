package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// headAxis is that of an attention's operands, and the place of the KV heads among their factors.
const headAxis = 1

// sharesKVHeads returns the share by which a mesh axis splits an attention's query heads among more ranks
// than there are KV heads, if q has that spec. The op's own rule has no label for that.
func (s site) sharesKVHeads(m mesh.Mesh, q mesh.Spec) (share, bool) {
	heads, kvHeads := s.In[0].Dim(headAxis), s.In[keyOperand].Dim(headAxis)
	for a, axis := range m {
		if kvHeads > 1 && axis.Size > kvHeads && axis.Size%kvHeads == 0 && heads%axis.Size == 0 &&
			q[a] == (mesh.Stripe{Stride: s.In[0].Shape[headAxis:].Len() / axis.Size}) {
			return share{label: s.in(0)[headAxis].Label, step: heads / axis.Size}, true
		}
	}
	return share{}, false
}

// withWholeKVHeads gives an attention a rule under which every rank has all the KV heads, and takes
// the one that it needs. The query heads have one label, and only the given share can divide it.
func (s site) withWholeKVHeads(only share) site {
	group := s.in(0)[headAxis+1]
	relabel := func(tensors [][]mesh.Factor) (all [][]mesh.Factor) {
		for _, f := range tensors {
			f = slices.Clone(f)
			switch i := slices.IndexFunc(f, func(f mesh.Factor) bool { return f.Label == only.label }); {
			case has(f, group.Label):
				f[i].Size *= group.Size
				f = slices.Delete(f, i+1, i+2)
			case i >= 0:
				f[i].Label = mesh.Whole
			}
			all = append(all, f)
		}
		return all
	}
	rule := *s.rule
	rule.In, rule.Out = relabel(rule.In), relabel(rule.Out)
	s.rule, s.only = &rule, only
	return s
}

// kvHeadsOf returns the KV heads that this rank's queries read, of those that it holds.
func (e *emitter) kvHeadsOf(s site, sp split, held int) span {
	axes := sp.on(s.only.label).list()
	if axes == nil {
		return span{0, held}
	}
	return span{e.Mesh.Coord(e.rank, axes[0]) * held / e.Mesh[axes[0]].Size, 1}
}
