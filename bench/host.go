package main

import (
	"errors"
	"fmt"
	"math"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// busRate is the bytes a second of a copy from pinned memory to a Hopper card.
const busRate = 46e9

// hostCase is a training step whose weights and gradients stay in host memory, as they do with no option.
type hostCase struct {
	name  string
	dtype tensor.Dtype
	loss  func(*net, size) node
	size  size
}

func hostCases() []hostCase {
	return []hostCase{
		{"H1", tensor.Float32, gpt2Loss, gpt2Size(4, 256)},
		{"H2", tensor.Float64, convnetLoss, size{"batch": 100, "side": 28, "channels": 32, "hidden": 625}},
		{"H3", tensor.Float32, perceptronLoss, size{"batch": 256, "width": 1024, "layers": 3}},
	}
}

// placement is one way to run a hostCase.
type placement struct {
	name            string
	resident, stock bool // the weights stay on the device; Gorgonia's own solver updates them
}

var placements = []placement{{name: "resident", resident: true}, {name: "no option"}, {name: "Gorgonia's solver", stock: true}}

// training is what some steps took, and the first losses.
type training struct {
	step, run time.Duration // medians: of a whole step, and of its RunAll
	losses    []float64
	bytes     int // of the weights
}

// train times steps that run back to back, by the wall clock.
func (s *stand) train(c hostCase, p placement) (t training, err error) {
	const warmups, fewest = 8, 3 // a machine pins memory that it has met a few times
	n := newNet(c.dtype, false)
	loss := c.loss(n, c.size)
	if _, err := G.Grad(loss, n.wrt...); err != nil {
		return t, err
	}
	for _, w := range n.wrt {
		t.bytes += w.Shape().TotalSize() * int(c.dtype.Size())
	}
	options := []fusegraph.Option{fusegraph.WithDevice(s.device), fusegraph.WithSeed(seed), fusegraph.BindDualValues(n.wrt...)}
	if p.resident {
		options = append(options, fusegraph.WithResident(n.wrt...))
	}
	m, err := fusegraph.NewMachine(n.graph, options...)
	if err != nil {
		return t, err
	}
	own := fusegraph.NewAdamSolver(G.WithLearnRate(learnRate))
	defer func() { err = errors.Join(err, own.Close(), m.Close()) }()
	solver, model := G.Solver(own), G.NodesToValueGrads(n.wrt)
	if p.stock {
		solver = G.NewAdamSolver(G.WithLearnRate(learnRate))
	}
	var steps, runs []time.Duration
	for spent := time.Duration(0); len(steps) < warmups+fewest || spent < s.budget; {
		start := time.Now()
		if err := m.RunAll(); err != nil {
			return t, err
		}
		runs = append(runs, time.Since(start))
		value, err := gvalue.Tensor(loss.Value())
		if err = errors.Join(err, solver.Step(model)); err != nil {
			return t, err
		}
		if steps = append(steps, time.Since(start)); len(steps) > warmups {
			spent += time.Since(start)
		} else {
			t.losses = append(t.losses, value.At(0))
		}
	}
	t.step, t.run = median(steps[warmups:]), median(runs[warmups:])
	return t, nil
}

// measureHost returns a case's rows of hostHeader's table. Each placement's losses must match the resident ones.
func (s *stand) measureHost(c hostCase, found func(measurement)) (rows string) {
	var resident training
	for _, p := range placements {
		m := measurement{Case: c.name, Mode: train, By: p.name}
		t, err := s.train(c, p)
		if p.resident {
			resident = t
		}
		for i := range min(len(t.losses), len(resident.losses)) {
			m.Error = max(m.Error, math.Abs(t.losses[i]/resident.losses[i]-1))
		}
		if err == nil && !(m.Error <= roundingLimits[fusegraph.Native]) {
			err = fmt.Errorf("the losses are %v, and with resident weights %v", t.losses, resident.losses)
		}
		if err != nil {
			m.Error, m.Failure = 0, err.Error()
			found(m)
			rows += row(c.name, p.name, "failed: "+m.Failure, "-", "-", "-")
			continue
		}
		m.Micros = t.step.Seconds() * 1e6
		found(m)
		copies := "-" // how many copies of the weights a step takes longer than a resident one
		if extra := (t.step - resident.step).Seconds() * busRate / float64(t.bytes); !p.resident && !p.stock {
			copies = fmt.Sprintf("%.1f", extra)
		}
		rows += row(c.name, p.name, micros(m), fmt.Sprint(t.run.Microseconds()), copies, fmt.Sprintf("%.1e", m.Error))
	}
	return rows
}

var hostHeader = header("Case", "Weights", "Step, µs", "RunAll, µs", "Copies", "Error of the losses")
