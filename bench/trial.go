package main

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// seed fixes dropout's masks and the sampled rows.
const seed = 1

// trial is a case in one mode, as a graph and the machine that runs it.
type trial struct {
	*net
	trains, evaluates bool
	whole             bool // a whole model: training means a loss, and a solver
	result            node // the output, or a whole model's loss in training
	machine           G.VM
	solver            G.Solver // nil unless a whole model trains
}

func newTrial(c benchCase, mode string, dtype tensor.Dtype, stock bool) (*trial, error) {
	t := &trial{net: newNet(dtype, stock || c.family.stock), trains: mode == train, whole: c.family.check == nil}
	t.result, t.evaluates = c.family.build(t.net, c.size), t.whole && !t.trains
	var err error
	switch {
	case t.trains && t.whole:
		t.result = G.Must(G.Mean(G.Must(G.Square(t.result))))
		_, err = G.Grad(t.result, t.wrt...)
	case t.trains:
		_, err = G.Backpropagate(G.Nodes{t.result}, G.Nodes{t.input("dy", t.result.Shape()...)}, t.wrt)
	}
	return t, err
}

// onFusegraph gives the trial a machine on which every operand and result is resident.
func (t *trial) onFusegraph(device string, precision fusegraph.Precision) error {
	outputs := append(G.Nodes{t.result}, t.others...)
	options := []fusegraph.Option{
		fusegraph.WithDevice(device), fusegraph.WithPrecision(precision), fusegraph.WithSeed(seed),
		fusegraph.WithOutputs(outputs...), fusegraph.WithResident(slices.Concat(t.inputs, outputs)...),
	}
	if t.evaluates {
		options = append(options, fusegraph.EvalMode())
	}
	m, err := fusegraph.NewMachine(t.graph, options...)
	if err != nil {
		return err
	}
	if t.machine = m; t.trains && t.whole {
		t.solver = fusegraph.NewAdamSolver(G.WithLearnRate(learnRate))
	}
	return nil
}

func (t *trial) onTapeMachine() {
	if !t.trains {
		t.machine = G.NewTapeMachine(t.graph, G.EvalMode())
		return
	}
	t.machine, t.solver = G.NewTapeMachine(t.graph, G.BindDualValues(t.wrt...)), G.NewAdamSolver(G.WithLearnRate(learnRate))
}

func (t *trial) close() error {
	err := t.machine.Close()
	if s, ok := t.solver.(*fusegraph.Solver); ok {
		err = errors.Join(err, s.Close())
	}
	return err
}

func (t *trial) run() error {
	t.machine.Reset()
	return t.machine.RunAll()
}

func (t *trial) update() error {
	if t.solver == nil {
		return nil
	}
	return t.solver.Step(G.NodesToValueGrads(t.wrt))
}

// step is what is timed.
func (t *trial) step() error {
	if err := t.run(); err != nil {
		return err
	}
	return t.update()
}

func (t *trial) download(nodes ...node) error {
	if m, ok := t.machine.(*fusegraph.Machine); ok {
		return m.Download(nodes...)
	}
	return nil
}

func (t *trial) output() (graph.Tensor, error) {
	all, err := t.tensors(t.result)
	return all[0], err
}

func (t *trial) tensors(nodes ...node) ([]graph.Tensor, error) {
	err := t.download(nodes...)
	all := make([]graph.Tensor, len(nodes))
	for i := 0; i < len(nodes) && err == nil; i++ {
		all[i], err = gvalue.Tensor(nodes[i].Value())
	}
	return all, err
}

// results gives the last run's result and then, in training, its gradients.
func (t *trial) results() ([]graph.Tensor, error) {
	output, err := t.output()
	all := []graph.Tensor{output}
	if err != nil || !t.trains {
		return all, err
	}
	if err := t.download(t.wrt...); err != nil {
		return nil, err
	}
	for _, x := range t.wrt {
		value, err := x.Grad()
		if err != nil {
			return nil, fmt.Errorf("the gradient of %s: %w", x.Name(), err)
		}
		gradient, err := gvalue.Tensor(value)
		if err != nil {
			return nil, err
		}
		all = append(all, gradient)
	}
	return all, nil
}
