package solver

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/passes"
)

// loaded holds a plan of the solver's that is ready to run, or none.
type loaded struct{ compiled *engine.Compiled }

func (l *loaded) load(g *graph.Graph, settings *engine.Settings, sig passes.Signature) error {
	c, err := engine.Compile(g, settings, sig, nil)
	if err == nil {
		err = c.Load()
	}
	if err == nil {
		l.compiled = c
	}
	return err
}

func (l *loaded) close() error {
	if l.compiled == nil {
		return nil
	}
	defer func() { l.compiled = nil }()
	return l.compiled.Close()
}
