package recurrence

import "github.com/fusegraph/fusegraph/graph"

// MarkSteps gives the matmuls that are left in recurrences, forward or backward, the origin
// graph.Recurrence, and puts their weights on the right.
func MarkSteps(g *graph.Graph) (*graph.Graph, error) {
	l := survey(g)
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		s := l.facts.At(n).series
		if s == nil || !s.multiplies() || !s.recurs() {
			return nil
		}
		orient := func(v *graph.Value) *graph.Value {
			if s.side == 0 {
				return b.Transpose(v)
			}
			return v
		}
		product := b.Op(graph.MatMul, orient(in[1-s.side]), orient(in[s.side]))
		product.Node.Origin = graph.Recurrence
		return []*graph.Value{orient(product)}
	})
}
