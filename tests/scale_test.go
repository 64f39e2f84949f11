package tests

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// growers add one repetition to a large graph, and return its new last node.
var growers = map[string]func(s *speller, x *G.Node) *G.Node{
	"chain": func(s *speller, x *G.Node) *G.Node { return must(G.Sin(must(G.Add(x, s.constant(0.5))))) },
	"layers": func(s *speller, x *G.Node) *G.Node {
		return s.residual(s.gate(s.selfAttention(x)))
	},
	"recurrent": func(s *speller, x *G.Node) *G.Node {
		if len(s.weights) == 1 {
			s.weight(0.3, 2, 6, 6)
		}
		return must(G.Tanh(must(G.Add(must(G.BatchedMatMul(x, s.weights[1])), s.weights[0]))))
	},
}

// largeGraph returns a graph of about n nodes. Gorgonia takes quadratic time to build it.
func largeGraph(name string, n int) *G.ExprGraph {
	s := &speller{net: newNet(tensor.Float32), counts: map[string]int{}, choose: func(_ string, options []string) string { return options[0] }}
	x := s.weight(1, 2, 5, 6)
	for len(s.AllNodes()) < n {
		x = growers[name](s, x)
	}
	return s.ExprGraph
}

// BenchmarkExplain times all that comes before the kernels' compilation, from reading the Gorgonia graph on.
func BenchmarkExplain(b *testing.B) {
	for _, name := range []string{"chain", "layers", "recurrent"} {
		for _, n := range []int{10_000, 100_000} {
			b.Run(fmt.Sprintf("%s/%d", name, n), func(b *testing.B) {
				g := largeGraph(name, n)
				b.ReportAllocs()
				for b.Loop() {
					_, err := fusegraph.Explain(g, fusegraph.WithTarget("sm_90a"))
					check(b, err)
				}
			})
		}
	}
}
