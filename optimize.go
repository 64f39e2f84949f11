package fusegraph

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/runtime/machine"
)

// Optimized is a graph with fused nodes, for Gorgonia's own machines.
type Optimized struct {
	// Graph runs on the TapeMachine and the LispMachine, and Grad works on it.
	Graph *G.ExprGraph
	// Report lists the fusions. Its Launches and PeakBytes are those of the
	// forward pass of the runs that have a fusion or a matmul.
	Report *Report

	impl *machine.Optimized
}

// Optimize returns a new graph in which each largest run of ops that fusegraph supports is one
// node, with one backward node, and leaves g as it is. The two graphs share the tensors bound
// to their inputs. Grad may be called on g before, or on the new graph afterwards.
//
// Inside a run, and between it and its gradient, values stay on the device. An op of your own ends a run.
func Optimize(g *G.ExprGraph, opts ...Option) (*Optimized, error) {
	c, err := configure(callOptimize, opts)
	if err != nil {
		return nil, err
	}
	o, summary, err := machine.Optimize(g, c)
	if err != nil {
		return nil, err
	}
	r := newReport(summary.Whole)
	r.recount(summary.Heavy)
	return &Optimized{Graph: o.Graph, Report: r, impl: o}, nil
}

// Node returns the node of the new graph that stands for one of the old. Use it
// with Let, Read, Grad and solvers. It returns nil for a node inside a fusion;
// name such a node in [WithOutputs] to keep it.
//
// For a node inside a run, the first call adds a node to Graph, so make it while no machine is running that.
// The node has the last run's value and gradient at once, and later runs compute them too.
func (o *Optimized) Node(old *G.Node) *G.Node {
	if o == nil || o.impl == nil {
		return nil
	}
	return o.impl.Node(old)
}

// Close frees the runs' kernels and memory. The graph cannot run afterwards.
func (o *Optimized) Close() error {
	if o == nil || o.impl == nil {
		return nil
	}
	return o.impl.Close()
}
