package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// Limits on one group, which keep its kernel within a thread's registers.
const (
	maxGroupSize  = 400
	maxGroupNodes = 16
)

// ambition is how much a GEMM may take on. It falls each time the target declines.
type ambition uint8

const (
	withSecond ambition = iota
	withEpilogue
	plain
)

// fusionGroup is the fusion nodes that run as one step.
type fusionGroup struct {
	*fuser
	nodes      []*fusionNode
	len, cols  int // of the grid; cols is 0 while it is free
	size       int
	needs      []*fusionGroup
	dependents []*fusionGroup // those that need it
	rank       int            // while joining: no less than that of any group that it needs
	visited    int
	joined     []*fusionGroup // other GEMMs that run in this one's step
	guest      bool           // it runs in the step of the group that it needs
}

type fuser struct {
	loadedBy map[*plan.Buffer][]*fusionGroup
	ambition map[*fusionNode]ambition
	epoch    int
}

// fuse merges fusion nodes into groups, and orders those. GEMMs first take all
// they can; where the target declines the outcome, they try again with less.
func fuse(nodes []*fusionNode, target plan.Target) []*fusionGroup {
	s := &fuser{ambition: map[*fusionNode]ambition{}}
	for _, p := range nodes {
		for _, e := range p.reads {
			for _, w := range e.from.writers {
				w.readers = append(w.readers, p)
			}
		}
	}
	for {
		groups, settled := s.merge(nodes), true
		for _, g := range groups {
			if len(g.nodes) == 1 || g.nodes[0].gemm == nil {
				continue
			}
			gemm := g.gemm()
			if _, isPlain := gemm.Plain(); isPlain || target.Fuses(gemm) {
				continue
			}
			settled, s.ambition[g.nodes[0]] = false, plain
			if gemm.B2 != nil {
				s.ambition[g.nodes[0]] = withEpilogue
			}
		}
		if joiner, ok := target.(plan.Joiner); settled && ok {
			s.join(groups, joiner)
		}
		if settled {
			return s.order(nodes)
		}
	}
}

func (s *fuser) merge(nodes []*fusionNode) []*fusionGroup {
	s.loadedBy = map[*plan.Buffer][]*fusionGroup{}
	for _, p := range nodes {
		p.group = nil
	}
	for _, p := range nodes {
		needs := s.needsOf(p)
		candidates := s.candidates(p, needs)
		i := slices.IndexFunc(candidates, func(g *fusionGroup) bool { return g.admits(p) && !s.leadsTo(needs, g) })
		g := &fusionGroup{fuser: s, len: p.len}
		if i >= 0 {
			g = candidates[i]
		}
		g.add(p, needs)
	}
	return s.order(nodes)
}

// order puts each group where its first fusion node stood, or after what it needs.
func (s *fuser) order(nodes []*fusionNode) []*fusionGroup {
	var order []*fusionGroup
	var visit func(g *fusionGroup)
	s.epoch++
	visit = func(g *fusionGroup) {
		if g.visited == s.epoch {
			return
		}
		g.visited = s.epoch
		for _, n := range g.needs {
			visit(n)
		}
		if !g.guest {
			order = append(order, g)
		}
	}
	for _, p := range nodes {
		if !p.lazy {
			visit(p.group)
		}
	}
	return order
}

func (s *fuser) needsOf(p *fusionNode) []*fusionGroup {
	var needs []*fusionGroup
	earlier := slices.Clone(p.after)
	for _, e := range p.reads {
		earlier = append(earlier, e.from.writers...)
	}
	s.epoch++
	for _, w := range earlier {
		if g := w.group; g.visited != s.epoch {
			g.visited, needs = s.epoch, append(needs, g)
		}
	}
	return needs
}

// candidates lists the groups that p would save memory traffic by joining: those
// that compute its operands, and then those that load the same large ones.
func (s *fuser) candidates(p *fusionNode, needs []*fusionGroup) []*fusionGroup {
	if p.work != nil || p.lazy {
		return nil
	}
	if p.gemm != nil {
		return s.partners(p)
	}
	candidates := slices.Clone(needs)
	slices.Reverse(candidates)
	for _, e := range p.reads {
		for _, g := range recent(s.loadedBy[e.at.buffer]) {
			if e.at.Modes.Distinct() == p.len && g.loads(e.at) {
				candidates = append(candidates, g)
			}
		}
	}
	return candidates
}

func (g *fusionGroup) loads(a memref) bool {
	return slices.ContainsFunc(g.nodes, func(p *fusionNode) bool {
		return slices.ContainsFunc(p.reads, func(e *expr) bool { return e.at.equal(a) })
	})
}

// recent returns the last few groups, which are the only ones worth trying.
func recent(groups []*fusionGroup) []*fusionGroup { return groups[max(0, len(groups)-4):] }

// partners lists the GEMMs that p could be the second half of: they have the
// same left operand, and some fusion node combines the two results element by element.
func (s *fuser) partners(p *fusionNode) []*fusionGroup {
	var partners []*fusionGroup
	for _, reader := range p.readers {
		if reader.value == nil || reader.cols != 0 || !reader.follows(p, 0) {
			continue
		}
		for _, e := range reader.reads {
			for _, w := range e.from.writers {
				if g := w.group; g != nil && w.gemm != nil && s.ambition[w] == withSecond && reader.follows(w, 0) &&
					w.sharesLeft(p) && w.cols == p.cols {
					partners = append(partners, g)
				}
			}
		}
	}
	return partners
}

// sharesLeft reports whether two GEMMs have the same left operand, and right ones of one type.
func (p *fusionNode) sharesLeft(other *fusionNode) bool {
	x, y := p.gemm, other.gemm
	return p.reads[0].at.equal(other.reads[0].at) && x.M == y.M && x.K == y.K && x.B.Buffer.DType == y.B.Buffer.DType && x.TF32 == y.TF32 &&
		(x.ScaleA == nil) == (y.ScaleA == nil) && (x.ScaleA == nil || p.reads[2].at.equal(other.reads[2].at))
}

// follows reports whether p reads w's result only at the grid point where w
// computes it, so that the value can stay in a register. If p's grid has rows
// of cols points, it may also read there what w computes once a row, or a
// GEMM's sums with their columns swapped.
func (p *fusionNode) follows(w *fusionNode, cols int) bool {
	for _, e := range p.reads {
		if !slices.Contains(e.from.writers, w) {
			continue
		}
		if len(e.from.writers) > 1 || w.rounds || w.mode == plan.ColumnSum || w.mode == plan.AbsMax || p.gemm != nil ||
			!e.at.equal(w.at) && (cols == 0 || !e.at.equal(w.at.repeated(cols)) && w.swapOf(e.at) == 0) || e.at.Modes.Len() != p.len {
			return false
		}
	}
	return true
}

// admits reports whether p fits the group's grid, and can run without the others' stores having landed.
func (g *fusionGroup) admits(p *fusionNode) bool {
	first := g.nodes[0]
	if first.work != nil || first.lazy || first.compute != p.compute || first.prepares != p.prepares ||
		len(g.nodes) >= maxGroupNodes || g.size+len(p.value.nodes()) > maxGroupSize {
		return false
	}
	if first.gemm != nil && (g.ambition[first] == plain || p.mode != plan.Each && p.mode != plan.AbsMax || p.len != g.len || p.gemm != nil && g.second() != nil) {
		return false
	}
	cols := max(g.cols, p.cols)
	perRow := g.cols > 0 && p.cols == 0 && p.len*g.cols == g.len
	if !perRow && (p.len != g.len || g.cols != 0 && p.cols != 0 && g.cols != p.cols || !p.splits(cols)) {
		return false
	}
	for _, member := range g.nodes {
		if cols != 0 && (p.transposes || member.transposes) {
			return false
		}
		if !p.follows(member, cols) || member == g.second() && !p.follows(member, 0) || g.cols == 0 && !member.splits(cols) || !p.mayOverwrite(member) {
			return false
		}
	}
	return true
}

// splits reports whether p can run on a grid with rows of cols points; 0 leaves that free.
func (p *fusionNode) splits(cols int) bool {
	if cols == 0 || p.cols == cols {
		return true
	}
	_, ok := p.at.view(cols)
	return ok && p.value.splits(cols)
}

// mayOverwrite reports whether p can share a step with a fusion node that it may have
// to follow: one that reads the input which p updates, each element where p writes it.
func (p *fusionNode) mayOverwrite(earlier *fusionNode) bool {
	if !slices.Contains(p.after, earlier) {
		return true
	}
	return earlier.cols == 0 && earlier.len == p.len && !slices.ContainsFunc(earlier.reads, func(e *expr) bool {
		return e.at.buffer == p.at.buffer && !e.at.equal(p.at)
	})
}

// maxSearch keeps the work for each fusion node constant. A group with more dependents
// than this lies far back, and seldom has a use for another fusion node.
const maxSearch = 512

// leadsTo reports whether any of from, other than g itself, may need g. Merging
// a fusion node that needs those into g would then form a cycle.
func (s *fuser) leadsTo(from []*fusionGroup, g *fusionGroup) bool {
	s.epoch++
	budget := maxSearch
	var exhausts func(at *fusionGroup) bool
	exhausts = func(at *fusionGroup) bool {
		if budget--; budget < 0 || at.visited == s.epoch {
			return budget < 0
		}
		at.visited = s.epoch
		return slices.ContainsFunc(at.dependents, exhausts)
	}
	others := slices.DeleteFunc(slices.Clone(from), func(at *fusionGroup) bool { return at == g })
	return len(others) > 0 && (exhausts(g) || slices.ContainsFunc(others, func(at *fusionGroup) bool { return at.visited == s.epoch }))
}

// need makes g run after each of the groups.
func (g *fusionGroup) need(groups ...*fusionGroup) {
	g.epoch++
	g.visited = g.epoch
	for _, n := range g.needs {
		n.visited = g.epoch
	}
	for _, n := range groups {
		if n.visited != g.epoch {
			n.visited, g.needs, n.dependents = g.epoch, append(g.needs, n), append(n.dependents, g)
		}
	}
}

func (g *fusionGroup) add(p *fusionNode, needs []*fusionGroup) {
	p.group = g
	g.nodes, g.cols = append(g.nodes, p), max(g.cols, p.cols)
	g.need(needs...)
	if p.work != nil {
		return
	}
	g.size += len(p.value.nodes())
	for _, e := range p.reads {
		if b := e.at.buffer; g.nodes[0].gemm == nil && !slices.Contains(recent(g.loadedBy[b]), g) {
			g.loadedBy[b] = append(g.loadedBy[b], g)
		}
	}
}

// second returns the group's second GEMM, if it has two.
func (g *fusionGroup) second() *fusionNode {
	for _, p := range g.nodes[1:] {
		if p.gemm != nil {
			return p
		}
	}
	return nil
}
