package solver

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// group is some learnables with options of their own, which come after the solver's.
type group struct {
	opts     []G.SolverOpt
	settings method.Settings
	size     int
}

// groups finds a learnable's group by its node, or else by its memory: it may wrap that node, or belong to a later graph.
type groups struct {
	byNode   map[*G.Node]*group
	byMemory map[gvalue.Span]member
}

type member struct {
	*group
	node  *G.Node
	value G.Value // keeps the memory from being reused
}

func (gs groups) of(learnable G.ValueGrad, value G.Value) *group {
	if node, _ := learnable.(*G.Node); gs.byNode[node] != nil || len(gs.byMemory) == 0 {
		return gs.byNode[node]
	}
	return gs.byMemory[gvalue.SpanOf(value)].group
}

// inherit puts nodes in the place of other graphs' on the same memory, so that a new graph for each step leaves nothing behind.
func (gs groups) inherit(nodes G.Nodes) {
	for _, n := range nodes {
		old := gs.byMemory[gvalue.SpanOf(n.Value())].node
		if g := gs.byNode[old]; g != nil && gs.byNode[n] == nil && old.Graph() != n.Graph() {
			delete(gs.byNode, old)
			gs.byNode[n] = g
		}
	}
}

// dropEmptyGroups frees the updates of the groups that have lost all their members.
func (s *state) dropEmptyGroups() (err error) {
	s.batches = slices.DeleteFunc(s.batches, func(b *batch) bool {
		empty := b.group != nil && b.group.size == 0
		if empty {
			err = errors.Join(err, b.close())
		}
		return empty
	})
	return err
}

// SetGroup makes the nodes a group, or replaces the options of the one that they are. A bad argument fails every later step.
func (s *Solver) SetGroup(nodes G.Nodes, opts []G.SolverOpt) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		if s.err = s.setGroup(nodes, opts); s.err != nil {
			s.err = fmt.Errorf("SetGroup: %w", s.err)
		}
	}
}

func (s *Solver) setGroup(nodes G.Nodes, opts []G.SolverOpt) error {
	switch {
	case slices.Contains(nodes, nil):
		return errors.New("a node is nil")
	case s.settings.Method == method.BarzilaiBorwein:
		return errors.New("Barzilai-Borwein finds one rate for all learnables")
	case len(nodes) == 0:
		return nil
	}
	s.state.claim(G.NodesToValueGrads(nodes)) // a run may rebind them
	defer s.state.release(nil)
	s.groups.inherit(nodes)
	members := map[*G.Node]*group{}
	g := s.groups.byNode[nodes[0]]
	for _, n := range nodes {
		if members[n] = nil; s.groups.byNode[n] != g {
			g = nil
		}
	}
	if g == nil || g.size != len(members) { // else its compiled update goes on serving
		g = &group{size: len(members)}
		for n := range members {
			if members[n] = g; s.groups.byNode[n] != nil {
				s.groups.byNode[n].size--
			}
		}
		maps.Copy(s.groups.byNode, members)
	}
	for _, n := range nodes {
		if v := gvalue.Behind(n.Value()); gvalue.SpanOf(v) != (gvalue.Span{}) {
			s.groups.byMemory[gvalue.SpanOf(v)] = member{g, n, v}
		}
	}
	g.opts = slices.Clone(opts)
	return errors.Join(s.settle(g), s.state.dropEmptyGroups())
}

// settle applies a group's options to a copy of the stock solver that has the solver's.
func (s *Solver) settle(g *group) (err error) {
	stock := reflect.New(reflect.TypeOf(s.stock).Elem())
	stock.Elem().Set(reflect.ValueOf(s.stock).Elem())
	g.settings, err = configure(stock.Interface().(G.Solver), s.settings.Method, g.opts)
	return err
}

func configure(stock G.Solver, m method.Method, opts []G.SolverOpt) (method.Settings, error) {
	for _, opt := range opts {
		if opt == nil {
			return method.Settings{Method: m}, errors.New("a solver option is nil")
		}
		opt(stock)
	}
	settings, err := frontend.SolverSettings(stock)
	settings.Method = m
	return settings, err
}
