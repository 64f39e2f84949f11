package frontend

import (
	"sync/atomic"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

var lastSource atomic.Uint64

// outdated lists the computed nodes that have a value which a run of p would not renew.
// Only another machine can have left one, so it looks only if one has run since.
func (s *Source) outdated(p *Program) (nodes G.Nodes) {
	if s.shared.lastRun.Load() == s.id {
		return nil
	}
	renewed := map[*G.Node]bool{}
	for _, o := range p.Outputs {
		renewed[o.holder] = true
	}
	for _, n := range s.nodes {
		if !isLeaf(n) && *nodeBound.of(n) != nil && !renewed[n] {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// Renewable lists the nodes that another of our machines has given a value, and that p computes but does not deliver.
func (s *Source) Renewable(p *Program) (nodes G.Nodes) {
	for _, n := range s.outdated(p) {
		s.shared.Lock()
		if _, typed := gvalue.NodeType(n); typed && s.shared.delivered[n.ID()] && p.computed[n] != nil && native(n) {
			nodes = append(nodes, n)
		}
		s.shared.Unlock()
	}
	return nodes
}

// Renew makes later imports deliver these nodes too, and no others beyond the options'.
func (s *Source) Renew(nodes G.Nodes) { s.renewed = nodes }

// Ran follows a run of p. It takes their values from the nodes that still have those of an earlier run.
func (s *Source) Ran(p *Program) {
	if s.shared.lastRun.Load() == s.id {
		return
	}
	for _, n := range s.outdated(p) {
		*nodeBound.of(n) = nil
	}
	s.shared.Lock()
	defer s.shared.Unlock()
	for _, o := range p.Outputs {
		if o.holder != nil {
			s.shared.delivered[o.holder.ID()] = true
		}
	}
	s.shared.lastRun.Store(s.id)
}
