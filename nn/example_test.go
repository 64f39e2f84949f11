package nn_test

import (
	"fmt"
	"log"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// oneHead returns an input of one sequence and one head, with one number at each position.
func oneHead(g *G.ExprGraph, name string, data ...float32) *G.Node {
	return G.NodeFromAny(g, tensor.New(tensor.WithShape(1, 1, len(data), 1), tensor.WithBacking(data)), G.WithName(name))
}

func stopAt(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// All scores are equal here, so each query takes the mean of the values in its window.
func ExampleAttention() {
	g := G.NewGraph()
	zeros, v := oneHead(g, "zeros", 0, 0, 0, 0), oneHead(g, "v", 0, 1, 2, 3)
	y, err := nn.Attention(zeros, zeros, v, nn.AttentionOptions{Window: nn.SlidingWindow(2)})
	stopAt(err)

	m, err := fusegraph.NewMachine(g)
	stopAt(err)
	stopAt(m.RunAll())
	fmt.Printf("%.1f\n", y.Value().Data())
	stopAt(m.Close())
	// Output: [0.0 0.5 1.5 2.5]
}

// Each run adds one position to the cache, and attends to all so far.
func ExampleKVCache() {
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: tensor.Float32, Batch: 1, KVHeads: 1, HeadSize: 1, Length: 8})
	stopAt(err)
	g := G.NewGraph()
	zero, v := oneHead(g, "zero", 0), oneHead(g, "v", 0)
	start := G.NewVector(g, tensor.Int, G.WithShape(1), G.WithName("start"))
	y, err := cache.Attention(zero, zero, v, start, nn.AttentionOptions{})
	stopAt(err)

	m, err := fusegraph.NewMachine(g, fusegraph.WithResident(cache.Nodes(g)...))
	stopAt(err)
	for position, value := range []float32{2, 4, 9} {
		stopAt(m.Let(start, tensor.New(tensor.WithShape(1), tensor.WithBacking([]int{position}))))
		stopAt(m.Let(v, tensor.New(tensor.WithShape(1, 1, 1, 1), tensor.WithBacking([]float32{value}))))
		stopAt(m.RunAll())
		fmt.Printf("%.1f\n", y.Value().Data())
	}
	stopAt(m.Close())
	// Output:
	// [2.0]
	// [3.0]
	// [5.0]
}
