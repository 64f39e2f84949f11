package graph_test

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

func TestEqualNodesMergeHoweverManyUsersAnOperandHas(t *testing.T) {
	const users = 10
	g, err := graph.Build(func(b *graph.Builder) (outputs []*graph.Value) {
		x := b.Input(graph.Type{DType: graph.F32, Shape: graph.Shape{users}})
		for range 2 {
			for i := range users {
				outputs = append(outputs, b.Slice(x, 0, i%2, 1, 1+i/2))
			}
		}
		return outputs
	})
	if err != nil {
		t.Fatal(err)
	}
	if len(g.Nodes) != users {
		t.Fatalf("want %d nodes, got\n%v", users, g)
	}
	for i, n := range g.Nodes {
		if g.Outputs[i].Node != n || g.Outputs[users+i].Node != n {
			t.Errorf("slice %d is not node %d both times", i, i)
		}
	}
}
