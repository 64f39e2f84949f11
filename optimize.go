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
	// forward pass of the nodes that run on the device.
	Report *Report

	nodes   map[*G.Node]*G.Node
	kernels *machine.Kernels
}

// Optimize returns a new graph in which each fusion is one differentiable node,
// and leaves g as it is. The two graphs share the tensors bound to their inputs.
// Grad may be called on g before, or on the new graph afterwards.
//
// Values pass between nodes in host memory, so on a GPU each fused node pays for
// its transfers. [NewMachine] does not.
func Optimize(g *G.ExprGraph, opts ...Option) (*Optimized, error) {
	c, err := configure(callOptimize, opts)
	if err != nil {
		return nil, err
	}
	o, err := machine.Optimize(g, c)
	if err != nil {
		return nil, err
	}
	r := newReport(o.Whole)
	r.recount(o.Heavy)
	return &Optimized{Graph: o.Graph, Report: r, nodes: o.Nodes, kernels: o.Kernels}, nil
}

// Node returns the node of the new graph that stands for one of the old. Use it
// with Let, Read, Grad and solvers. It returns nil for a node that is now inside
// another; name such a node in [WithOutputs] to keep it.
func (o *Optimized) Node(old *G.Node) *G.Node {
	if o == nil {
		return nil
	}
	return o.nodes[old]
}

// Close frees the fused nodes' kernels and memory. The graph cannot run afterwards.
func (o *Optimized) Close() error {
	if o == nil || o.kernels == nil {
		return nil
	}
	return o.kernels.Close()
}
