package engine

import (
	"fmt"
	"runtime/debug"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/passes"
)

// updates is a solver's step of about n nodes, which changes each weight in place.
func updates(n int) (*graph.Graph, passes.Signature, error) {
	sig := passes.Signature{Update: map[int]int{}}
	g, err := graph.Build(func(b *graph.Builder) (outputs []*graph.Value) {
		t, resident := graph.Type{DType: graph.F32, Shape: graph.Shape{4, 4}}, plan.Param{Resident: true}
		for i := range n / 4 {
			outputs = append(outputs, b.Op(graph.Sub, b.Input(t), b.Scalar(graph.Mul, b.Input(t), 0.01)))
			sig.Inputs, sig.Outputs, sig.Update[i] = append(sig.Inputs, resident, resident), append(sig.Outputs, resident), 2*i
		}
		return outputs
	})
	return g, sig, err
}

// BenchmarkCompile times the passes, differentiation and lowering on large graphs.
func BenchmarkCompile(b *testing.B) {
	target, err := cuda.Target("sm_90a")
	if err != nil {
		b.Fatal(err)
	}
	run := func(name string, s Settings, build func(n int) (*graph.Graph, passes.Signature, error)) {
		for _, n := range []int{10_000, 100_000} {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				g, sig, err := build(n)
				s.Target = target
				b.ReportAllocs()
				for err == nil && b.Loop() {
					_, err = Compile(g, &s, sig, nil)
					// A program compiles its graph once, so no run may reuse the pages of the one before.
					b.StopTimer()
					debug.FreeOSMemory()
					b.StartTimer()
				}
				if err != nil {
					b.Fatal(err)
				}
			})
		}
	}
	large := func(kind string) func(int) (*graph.Graph, passes.Signature, error) {
		return func(n int) (*graph.Graph, passes.Signature, error) {
			g, err := randgraph.Large(kind, n)
			return g, passes.Signature{}, err
		}
	}
	for _, kind := range randgraph.LargeKinds() {
		run(kind, Settings{}, large(kind))
	}
	run("fp8", Settings{Storage: graph.BF16, FP8: &passes.FP8{Force: true}}, large("layers"))
	run("updates", Settings{}, updates)
}
