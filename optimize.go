package fusegraph

import (
	"errors"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/passes"
)

// Optimized is a graph with fused nodes, for Gorgonia's own machines.
type Optimized struct {
	// Graph runs on the TapeMachine and the LispMachine, and Grad works on it.
	Graph *G.ExprGraph
	// Report lists the fusions. Its Launches and PeakBytes are those of the
	// forward pass of the nodes that run on the device.
	Report *Report

	nodes   map[*G.Node]*G.Node
	kernels *kernels
}

// Optimize returns a new graph in which each fusion is one differentiable node,
// and leaves g as it is. The two graphs share the tensors bound to their inputs.
// Grad may be called on g before, or on the new graph afterwards.
//
// Values pass between nodes in host memory, so on a GPU each fused node pays for
// its transfers. [NewMachine] does not.
func Optimize(g *G.ExprGraph, opts ...Option) (*Optimized, error) {
	m, err := open(callOptimize, g, opts)
	if err != nil {
		return nil, failure(err)
	}
	m.client.Lock(resident.Using)
	o, err := optimize(m)
	m.client.Unlock()
	if err = errors.Join(failure(err), m.Close()); err != nil {
		return nil, err
	}
	c := resident.NewClient(o.Graph) // so that its nodes follow weights that are trained on a device
	c.Lock(resident.Using)
	defer c.Unlock()
	c.Watch()
	return o, nil
}

// optimize takes its fusions from the plan of a machine that has not run.
func optimize(m *Machine) (*Optimized, error) {
	host := cpu.Open()
	k := &kernels{heavy: m.config.Settings, light: engine.Settings{Device: host, Target: host.Target(), Without: m.config.Without}}
	opts := frontend.RebuildOptions{Random: m.config.random, Compile: k.compile}
	for _, r := range m.current.Remarks {
		if r.Kind != passes.Declined {
			opts.Fusions = append(opts.Fusions, frontend.Fusion{Op: r.Rule, Names: r.Names})
		}
	}
	rebuilt, err := m.source.Rebuild(opts)
	if err != nil {
		return nil, err
	}
	o := &Optimized{Graph: rebuilt.Graph, Report: m.Report(), nodes: rebuilt.Nodes, kernels: k}
	return o, o.Report.recount(rebuilt.Heavy, &k.heavy)
}

// recount replaces the figures of a whole graph's plan by those of its pieces.
func (r *Report) recount(pieces []frontend.Piece, s *engine.Settings) error {
	fused := []graph.Op{graph.ResidualDropoutBias, graph.DualGemmGLU, graph.Attention}
	r.Launches, r.PeakBytes, r.subject.Plan = 0, 0, nil
	for _, op := range fused {
		r.counts[op] = 0
	}
	for _, p := range pieces {
		c, err := engine.Compile(p.Graph, s, passes.Signature{}, func(i int) (graph.Tensor, bool) {
			if n := p.Operands[i]; n.Op() == nil && n.Value() != nil {
				data, err := gvalue.Tensor(n.Value())
				t := p.Graph.Inputs[i].Type
				return graph.Tensor{Type: t, Bytes: data.Bytes}, err == nil && data.DType == t.DType && data.Len() == t.Len()
			}
			return graph.Tensor{}, false
		})
		if err != nil {
			return err
		}
		r.Launches += c.Plan.Launches()
		r.PeakBytes += c.Plan.PeakBytes()
		for _, op := range fused {
			r.counts[op] += c.Counts[op]
		}
	}
	r.subject.Launches, r.subject.PeakBytes = r.Launches, r.PeakBytes
	return nil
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
	return failure(o.kernels.close())
}

// kernels owns what an optimized graph's ops have compiled.
type kernels struct {
	heavy, light engine.Settings

	running sync.RWMutex // held for reading while an op runs
	closed  bool
	mu      sync.Mutex
	funcs   []*engine.Func
}

func (k *kernels) compile(g *graph.Graph, heavy bool) irop.Runner {
	settings := &k.light
	if heavy {
		settings = &k.heavy
	}
	f := engine.NewFunc(g, settings)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.funcs = append(k.funcs, f)

	return func(in []graph.Tensor, random philox.State) ([]graph.Tensor, error) {
		k.running.RLock()
		defer k.running.RUnlock()
		if k.closed {
			return nil, failure(errors.New("the optimized graph is closed"))
		}
		inputs := make([][]byte, len(in))
		for i, t := range in {
			inputs[i] = t.Bytes
		}
		out, outputs := make([]graph.Tensor, len(g.Outputs)), make([][]byte, len(g.Outputs))
		for i, v := range g.Outputs {
			out[i] = graph.NewTensor(v.Type, nil)
			outputs[i] = out[i].Bytes
		}
		return out, failure(f.Call(inputs, outputs, random))
	}
}

func (k *kernels) close() error {
	k.running.Lock()
	defer k.running.Unlock()
	k.mu.Lock()
	defer k.mu.Unlock()
	var errs []error
	for _, f := range k.funcs {
		errs = append(errs, f.Close())
	}
	k.closed, k.funcs = true, nil
	return errors.Join(errs...)
}
