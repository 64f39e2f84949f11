package machine

import (
	"errors"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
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
	Graph *G.ExprGraph
	Nodes map[*G.Node]*G.Node // from the old graph's to the new one's
	// Whole describes a machine for the old graph, and Heavy has the forward plan of each new node that runs on the device.
	Whole Description
	Heavy []*engine.Compiled
	*Kernels
}

// Optimize rebuilds g with one node for each fusion.
func Optimize(g *G.ExprGraph, config *Config) (*Optimized, error) {
	m, err := open(g, config, false)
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
	k := &Kernels{heavy: m.config.Settings, light: engine.Settings{Device: host, Target: host.Target(), Without: m.config.Without}}
	opts := frontend.RebuildOptions{Random: m.config.Random, Compile: k.compile}
	for _, r := range m.current.Named().Remarks {
		if r.Kind != passes.Declined {
			opts.Fusions = append(opts.Fusions, frontend.Fusion{Op: r.Rule, Names: r.Names})
		}
	}
	rebuilt, err := m.source.Rebuild(opts)
	if err != nil {
		return nil, err
	}
	o := &Optimized{Graph: rebuilt.Graph, Nodes: rebuilt.Nodes, Whole: m.describe(), Kernels: k}
	for _, p := range rebuilt.Heavy {
		c, err := engine.Compile(p.Graph, &k.heavy, passes.Signature{}, func(i int) (graph.Tensor, bool) {
			if n := p.Operands[i]; n.Op() == nil && n.Value() != nil {
				data, err := gvalue.Tensor(n.Value())
				t := p.Graph.Inputs[i].Type
				return graph.Tensor{Type: t, Bytes: data.Bytes}, err == nil && data.DType == t.DType && data.Len() == t.Len()
			}
			return graph.Tensor{}, false
		})
		if err != nil {
			return nil, err
		}
		o.Heavy = append(o.Heavy, c)
	}
	return o, nil
}

// Kernels owns what an optimized graph's ops have compiled.
type Kernels struct {
	heavy, light engine.Settings

	running sync.RWMutex // held for reading while an op runs
	closed  bool
	mu      sync.Mutex
	funcs   []*engine.Func
}

func (k *Kernels) compile(g *graph.Graph, heavy bool) irop.Runner {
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
		out, err := f.Call(in, random)
		return out, failure(err)
	}
}

// Close frees them. No op can run afterwards.
func (k *Kernels) Close() error {
	k.running.Lock()
	defer k.running.Unlock()
	k.mu.Lock()
	defer k.mu.Unlock()
	errs := lists.Map(k.funcs, (*engine.Func).Close)
	k.closed, k.funcs = true, nil
	return failure(errors.Join(errs...))
}
