package frontend

import (
	"errors"
	"fmt"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// Rebuilt is a Gorgonia graph whose ops run on our kernels.
type Rebuilt struct {
	Graph *G.ExprGraph
	Heavy []Subgraph

	mu      sync.Mutex          // is held while Graph grows
	copies  map[*G.Node]*G.Node // by the source's node
	inside  map[*G.Node]place   // the source's nodes that are steps, whether or not they have a copy
	runs    []*run
	kernels *kernels
}

type place struct {
	run  *run
	step int
}

// Node returns the node that stands for one of the source's, or nil. With an error, the node lacks the last run's value.
func (r *Rebuilt) Node(old *G.Node) (n *G.Node, err error) {
	at, inside := r.inside[old]
	if !inside {
		return r.copies[old], nil
	}
	defer contain(&err, "adding a node")
	r.mu.Lock()
	defer r.mu.Unlock()
	defer separateHashes(r.Graph)
	return at.run.ask(at.step)
}

// Close frees all that the graph's ops have compiled. None can run afterwards.
func (r *Rebuilt) Close() error {
	return errors.Join(append(lists.Map(r.runs, (*run).close), r.kernels.close())...)
}

// kernels owns what the ops outside runs have compiled.
type kernels struct {
	running sync.RWMutex // held for reading while an op runs
	closed  bool
	mu      sync.Mutex
	runners []Runner
}

func (k *kernels) add(g *graph.Graph, c Compiler) irop.Runner {
	runner := c.Compile(g)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.runners = append(k.runners, runner)

	return func(in []graph.Tensor, random philox.State) ([]graph.Tensor, error) {
		k.running.RLock()
		defer k.running.RUnlock()
		out, err := lists.Map(g.Outputs, func(v *graph.Value) graph.Tensor { return graph.NewTensor(v.Type, nil) }), errGraphClosed
		if !k.closed {
			err = runner.Run(in, out, random)
		}
		if err != nil {
			return nil, fmt.Errorf("fusegraph: %w", err)
		}
		return out, nil
	}
}

func (k *kernels) close() error {
	k.running.Lock()
	defer k.running.Unlock()
	k.mu.Lock()
	defer k.mu.Unlock()
	errs := lists.Map(k.runners, Runner.Close)
	k.closed, k.runners = true, nil
	return errors.Join(errs...)
}
