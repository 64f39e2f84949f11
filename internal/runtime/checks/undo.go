package checks

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Update is an output that replaces an input in place.
type Update struct{ Output, Input int }

// Log returns a graph with g's inputs that saves what the updates are about to replace. It has two outputs for each:
// rows of the input, and their numbers. A number that names no row is to be ignored.
func Log(g *graph.Graph, updates []Update) (*graph.Graph, error) {
	var wanted []*graph.Value
	for _, u := range updates {
		if n := overwriteOf(g.Outputs[u.Output], g.Inputs[u.Input]); n != nil {
			wanted = append(wanted, n.In[0], n.In[2])
		} else {
			wanted = append(wanted, g.Inputs[u.Input], g.Inputs[u.Input])
		}
	}
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		outputs := part(b, g, wanted)
		for i := 0; i < len(outputs); i += 2 {
			table, indices := outputs[i], outputs[i+1]
			if table == indices { // all of it is one row
				outputs[i+1] = b.Fill(graph.Type{DType: graph.I64, Shape: graph.Shape{1}}, 0)
				continue
			}
			within := b.Scalar(graph.Min, b.Scalar(graph.Max, indices, 0), float64(table.Dim(0)-1))
			outputs[i] = b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, table, within)
		}
		return outputs
	})
}

// Undo puts one update's outputs of a Log back in its input.
func Undo(input, rows, numbers graph.Tensor) {
	size := len(rows.Bytes) / numbers.Len()
	for j := range numbers.Len() {
		if at := numbers.Int(j); at >= 0 && at < int64(len(input.Bytes)/size) {
			copy(input.Bytes[int(at)*size:], rows.Bytes[j*size:][:size])
		}
	}
}

// overwriteOf returns the node that makes v from input by replacing rows, as in a KV cache, or nil.
// Finding the rows a second time must call none of the user's ops.
func overwriteOf(v, input *graph.Value) *graph.Node {
	n := stored(v).Node
	if n.Op != graph.Overwrite || n.Axes[0] != 0 || stored(n.In[0]) != input ||
		slices.ContainsFunc(graph.Ancestors(n.In[2]), func(n *graph.Node) bool { return n.Op == graph.Host }) {
		return nil
	}
	return n
}

// stored looks through the ops that leave the elements in memory as they are.
func stored(v *graph.Value) *graph.Value {
	for v.Node.Op == graph.Reshape || v.Node.Op == graph.RoundE4M3 || v.Node.Op == graph.CeilE8M0 {
		v = v.Node.In[0]
	}
	return v
}
