package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// choose splits a node, given its operands' specs and those that are wanted of its results.
func (l *propagation) choose(s site, results []mesh.Spec) (sp split) {
	if s.rule == nil {
		return sp
	}
	m := l.opts.Mesh
	offers := make([][]share, len(m))
	reduces := false
	for a := range m {
		offers[a] = make([]share, len(s.In))
		for i, v := range s.In {
			offers[a][i] = locate(s.in(i), m[a].Size, l.of(v).spec[a])
		}
		for _, sh := range offers[a] {
			if sh.step != 0 && s.reduces(sh.label) && l.agree(s, a, sh) && s.take(m, &sp, a, sh) {
				reduces = true
			}
		}
	}
	for a := range m {
		if sp[a].step != 0 {
			continue
		}
		kept := l.ranked(s, a, offers[a], reduces)
		var wanted share
		for k, spec := range results {
			if wanted.step == 0 {
				wanted = locate(s.out(k), m[a].Size, spec[a])
			}
		}
		if slices.Contains(kept, wanted) {
			s.take(m, &sp, a, wanted)
		}
		for _, sh := range append(kept, wanted) {
			s.take(m, &sp, a, sh)
		}
	}
	return s.unbroken(m, sp)
}

// agree reports whether every operand has the share on a mesh axis, or can take it without moving.
func (l *propagation) agree(s site, axis int, sh share) bool {
	for i, v := range s.In {
		f, needed := l.of(v), sh.stripe(s.in(i))
		if f.spec[axis] != needed && (f.spec[axis].Stride != 0 || f.fixed) {
			return false
		}
	}
	return true
}

// ranked lists the operands' offers for a mesh axis that a result can keep, best first.
func (l *propagation) ranked(s site, axis int, offers []share, reduces bool) []share {
	var keepers []int
	for i, sh := range offers {
		if sh.step != 0 && !s.reduces(sh.label) {
			keepers = append(keepers, i)
		}
	}
	slices.SortStableFunc(keepers, func(i, j int) int { return l.of(s.In[j]).bulk - l.of(s.In[i]).bulk })
	if (s.Op == graph.MatMul || s.Op.Convolves()) && len(keepers) > 0 && offers[0].step != 0 && offers[1].step != 0 && offers[0] != offers[1] {
		loser := 1 - keepers[0]
		if len(keepers) == 2 {
			if loser = 0; reduces || l.yields[axis] == 2 {
				loser = 1
			}
			keepers = []int{1 - loser, loser}
		}
		if l.yields[axis] == 0 && !reduces {
			l.yields[axis] = loser + 1
		}
	}
	kept := make([]share, len(keepers))
	for k, i := range keepers {
		kept[k] = offers[i]
	}
	return slices.Compact(kept)
}
