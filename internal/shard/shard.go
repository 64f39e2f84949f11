// Package shard partitions a graph over a mesh. It works out how every value is
// shared out, and builds one rank's graph, with the collectives that join it to the others.
package shard

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mesh"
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
	Collectives     []Collective // by graph.Comm.Order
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
	r := &Result{Mesh: opts.Mesh}
	var err error
	r.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		m := mover{Builder: b, Result: r, rank: opts.Rank}
		var inputs []*graph.Value
		for i, v := range g.Inputs {
			b.Names, r.Inputs = v.Node.Names, append(r.Inputs, opts.Inputs[i])
			inputs = append(inputs, b.Input(m.localType(v.Type, r.Inputs[i])))
		}
		for i, v := range g.Inputs {
			inputs[i] = m.gather(inputs[i], v.Shape, r.Inputs[i], mesh.Spec{}, "every op runs on whole operands")
		}
		b.Names = nil
		outputs := b.Inline(g, inputs, nil)
		for i, v := range g.Outputs {
			r.Outputs = append(r.Outputs, opts.Outputs[i])
			if input, ok := opts.Like[i]; ok {
				r.Outputs[i] = r.Inputs[input]
			}
			outputs[i] = m.cut(outputs[i], v.Shape, mesh.Spec{}, r.Outputs[i])
		}
		return outputs
	})
	return r, err
}
