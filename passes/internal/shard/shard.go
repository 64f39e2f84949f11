// Package shard partitions a graph over a mesh. It works out how every value is
// shared out, and builds one rank's graph, with the collectives that join it to the others.
package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Options says what is fixed about a partition.
type Options struct {
	Mesh mesh.Mesh
	Rank int
	// Inputs and Outputs give the spec of the graph's input or output of that
	// index. The others get the spec that suits the graph best.
	Inputs, Outputs map[int]mesh.Spec
	// Like maps an output to an input of its shape whose spec it takes, as a gradient does.
	Like map[int]int
}

// Result is one rank's part of a graph. Only Graph differs between ranks.
type Result struct {
	// Graph has the original's inputs and outputs, each in the shape of its shard.
	Graph           *graph.Graph
	Mesh            mesh.Mesh
	Inputs, Outputs []mesh.Spec
	// Values has the spec of every value of the original that is computed.
	Values      map[*graph.Value]mesh.Spec
	Collectives []Collective // by graph.Comm.Order
}

// Collective describes one collective of a Result.
type Collective struct {
	Op    graph.Op
	Axes  []int      // of the mesh
	Type  graph.Type // of the larger of its operand and its result
	Cause string
	Names []string // the user's nodes
}

// Partition returns one rank's part of g, which must be free of Grad nodes.
func Partition(g *graph.Graph, opts Options) (*Result, error) {
	l, image, err := layOut(g, opts, func(*graph.Node) bool { return false })
	if err == nil && l.gathersLogits() {
		l, image, err = layOut(g, opts, isLoss)
	}
	if err != nil {
		return nil, err
	}
	g = l.Graph
	r := &Result{Mesh: opts.Mesh, Values: make(map[*graph.Value]mesh.Spec, len(image))}
	for original, v := range image {
		r.Values[original] = l.of(v).spec
	}
	for _, v := range g.Inputs {
		r.Inputs = append(r.Inputs, l.of(v).spec)
	}
	for i := range g.Outputs {
		r.Outputs = append(r.Outputs, l.output(i))
	}
	r.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		return newEmitter(mover{b, r, opts.Rank}, l).emit()
	})
	return r, err
}

// layOut finds the spec of every value, once expand has had its way.
func layOut(g *graph.Graph, opts Options, also func(*graph.Node) bool) (*propagation, map[*graph.Value]*graph.Value, error) {
	g, image, err := expand(g, also)
	if err != nil {
		return nil, nil, err
	}
	l, err := propagate(g, opts)
	return l, image, err
}

func isLoss(n *graph.Node) bool { return n.Op == graph.CrossEntropy || n.Op == graph.CrossEntropyGrad }

// gathersLogits reports whether ranks split the classes of a loss. Its rule wants whole
// rows, where its decomposition exchanges only a few numbers for each.
func (l *propagation) gathersLogits() bool {
	for i, s := range l.sites {
		if isLoss(s.Node) && !refines(l.splits[i].spec(s.in(0)), l.of(s.In[0]).spec) {
			return true
		}
	}
	return false
}

// expand decomposes the composites that have no sharding rule of their own, as lowering would,
// and also some others. It maps each value of g to the one that stands for it.
func expand(g *graph.Graph, also func(*graph.Node) bool) (*graph.Graph, map[*graph.Value]*graph.Value, error) {
	expands := func(n *graph.Node) bool { return n.Op.Class() == graph.Composite && (n.Sharding() == nil || also(n)) }
	image := map[*graph.Value]*graph.Value{}
	for _, v := range g.Inputs {
		image[v] = v
	}
	for _, n := range g.Nodes {
		for _, v := range n.Out {
			image[v] = v
		}
	}
	for slices.ContainsFunc(g.Nodes, expands) {
		next := make(map[*graph.Value]*graph.Value, len(image))
		simpler, err := graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) (out []*graph.Value) {
			if expands(n) {
				out = b.Decompose(n, in)
			} else {
				out = b.Copy(n, in).Out
			}
			for i, v := range n.Out {
				next[v] = out[i]
			}
			return out
		})
		if err != nil {
			return nil, nil, err
		}
		for i, v := range g.Inputs {
			next[v] = simpler.Inputs[i]
		}
		for original, v := range image {
			if image[original] = next[v]; next[v] == nil {
				delete(image, original)
			}
		}
		g = simpler
	}
	return g, image, nil
}
