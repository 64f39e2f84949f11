package engine

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/randgraph"
)

// BenchmarkCompile times the passes, differentiation and lowering on large graphs.
func BenchmarkCompile(b *testing.B) {
	target, err := cuda.Target("sm_90a")
	if err != nil {
		b.Fatal(err)
	}
	for _, kind := range randgraph.LargeKinds() {
		for _, n := range []int{10_000, 100_000} {
			b.Run(fmt.Sprint(kind, "/", n), func(b *testing.B) {
				g, err := randgraph.Large(kind, n)
				b.ReportAllocs()
				for err == nil && b.Loop() {
					_, err = Compile(g, &Settings{Target: target}, Signature{}, nil)
				}
				if err != nil {
					b.Fatal(err)
				}
			})
		}
	}
}
