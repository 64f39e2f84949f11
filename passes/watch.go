package passes

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// What a watch found in a value.
const (
	foundInf = 1
	foundNaN = 2
)

// Watches look for NaN or infinity in the results of some nodes.
type Watches struct {
	Output int           // of the Program: a float32 flag for each node
	Nodes  []*graph.Node // in the order in which they run
}

// Check takes the flags of a run, and returns an error that names the first node with one.
func (w *Watches) Check(flags []float32) error {
	for i, found := range flags {
		if n := w.Nodes[i]; found != 0 {
			return fmt.Errorf("%s in the result of %s, from node %q", [...]string{foundInf: "Inf", foundNaN: "NaN"}[int(found)], n.Op, n.Names)
		}
	}
	return nil
}

func addWatches(c *compilation) (err error) {
	g := c.Graph
	w := &Watches{Output: len(g.Outputs), Nodes: watchable(g)}
	if len(w.Nodes) == 0 {
		return nil
	}
	wider := *g
	wider.Outputs = slices.Clone(g.Outputs)
	for _, n := range w.Nodes {
		wider.Outputs = append(wider.Outputs, n.Out[0])
	}
	c.Program, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		results := b.Inline(&wider, b.InputsLike(g), nil)
		return append(results[:w.Output:w.Output], c.flags(b, results[w.Output:]))
	})
	if err == nil {
		c.Watches, c.Signature = w, c.Signature.For(c.Program)
	}
	return err
}

// watchable lists the nodes whose results a watch inspects: those that compute
// floating-point values. Inputs, constants and padding may hold what they like,
// and so may what attention takes as its mask or computes inside its kernel.
func watchable(g *graph.Graph) []*graph.Node {
	seen := map[*graph.Value]bool{}
	for _, v := range g.Outputs {
		seen[v] = true
	}
	var nodes []*graph.Node
	for _, n := range slices.Backward(g.Nodes) {
		if !slices.ContainsFunc(n.Out, func(v *graph.Value) bool { return seen[v] }) {
			continue
		}
		operands := n.In
		if n.Op.Has(graph.Attends) {
			operands = slices.Concat(n.In[:3], n.In[5:len(n.In)-len(n.Extras().Operands())])
		}
		for _, v := range operands {
			seen[v] = true
		}
		moves := n.Op.Class() == graph.View || n.Op == graph.Pad || n.Op == graph.Concat || n.Op == graph.Seed
		if len(n.In) > 0 && !moves && n.Out[0].DType.IsFloat() {
			nodes = append(nodes, n)
		}
	}
	slices.Reverse(nodes)
	return nodes
}

// flags returns a vector with, for each value, the worst that a watch finds in it, or 0.
func (c *compilation) flags(b *graph.Builder, values []*graph.Value) *graph.Value {
	flags := make([]*graph.Value, len(values))
	for i, v := range values {
		x := b.Reshape(v, v.Len())
		found := b.Fill(x.Type, 0)
		if c.opts.WatchInf {
			found = b.Scalar(graph.Mul, b.Scalar(graph.Eq, b.Op(graph.Abs, x), math.Inf(1)), foundInf)
		}
		if c.opts.WatchNaN {
			found = b.Op(graph.Select, b.Op(graph.Ne, x, x), b.Fill(x.Type, foundNaN), found)
		}
		flags[i] = b.Convert(b.Reduce(graph.ReduceMax, found, 0), graph.F32)
	}
	return b.Concat(0, flags...)
}
