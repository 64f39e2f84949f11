package solver

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// group is some learnables with options of their own, which come after the solver's.
type group struct {
	opts     []G.SolverOpt
	settings method.Settings
	size     int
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
	members := map[*G.Node]*group{}
	g := s.groups[nodes[0]]
	for _, n := range nodes {
		if members[n] = nil; s.groups[n] != g {
			g = nil
		}
	}
	if g == nil || g.size != len(members) { // else its compiled update goes on serving
		g = &group{size: len(members)}
		for n := range members {
			if members[n] = g; s.groups[n] != nil {
				s.groups[n].size--
			}
		}
		maps.Copy(s.groups, members)
	}
	g.opts = slices.Clone(opts)
	return s.settle(g)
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
