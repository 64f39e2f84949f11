package nn

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// StopGradient has the value of x, and counts as a constant for gradients.
func StopGradient(x *G.Node) (*G.Node, error) {
	return irop.Apply(nil, irop.Func{
		Name: "nn.StopGradient", Frozen: []int{0},
		Body: func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
			return b.Op(graph.StopGradient, in[0])
		},
	}, x)
}
