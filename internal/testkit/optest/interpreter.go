package optest

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
)

// Interpreter is a machine made of the importer and the reference interpreter alone.
type Interpreter struct {
	Source    *frontend.Source
	Program   *frontend.Program
	Seed, Run uint64 // the caller advances Run, so runs repeat by default
	state     frontend.State
}

// Interpret imports g.
func Interpret(g *G.ExprGraph, opts frontend.Options) (*Interpreter, error) {
	src, err := frontend.Open(g, opts)
	if err != nil {
		return nil, err
	}
	m := &Interpreter{Source: src}
	return m, m.load()
}

func (m *Interpreter) load() (err error) {
	if state := m.Source.State(); m.Program == nil || state != m.state {
		m.state = state
		if m.Program, err = m.Source.Import(); err == nil {
			err = graph.Verify(m.Program.Graph)
		}
	}
	return err
}

// RunAll implements gorgonia.VM.
func (m *Interpreter) RunAll() error {
	if err := m.load(); err != nil {
		return err
	}
	var inputs []graph.Tensor
	for _, in := range m.Program.Inputs {
		t, err := in.Data()
		if err != nil {
			return err
		}
		inputs = append(inputs, t)
	}
	results, err := graph.Interpret(m.Program.Graph, inputs, m.Seed, m.Run)
	if err != nil {
		return err
	}
	for i, o := range m.Program.Outputs {
		if err := o.Deliver(results[i].Convert(o.Type.DType).Bytes); err != nil {
			return err
		}
	}
	return nil
}

// Reset implements gorgonia.VM.
func (*Interpreter) Reset() {}

// Close implements gorgonia.VM.
func (m *Interpreter) Close() error {
	m.Source.Close()
	return nil
}

// Count is the number of nodes of an op in the imported graph.
func (m *Interpreter) Count(op graph.Op) (count int) {
	for _, n := range m.Program.Graph.Nodes {
		if n.Op == op {
			count++
		}
	}
	return count
}
