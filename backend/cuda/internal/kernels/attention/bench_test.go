package attention

import (
	"fmt"
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func BenchmarkForward(b *testing.B) {
	for _, c := range at.Benchmarks {
		for _, a := range []*plan.Attention{c.Step(graph.BF16), c.Step(graph.F32), inTF32(c), c.FP8(graph.BF16, plan.DefaultPromote)} {
			b.Run(fmt.Sprint(c.Name, "/", a.Q.Buffer.DType, map[bool]string{true: "-tf32"}[a.TF32]), func(b *testing.B) {
				rig := kerneltest.Open(b)
				tr := onOnePath(b, rig.GPU, c.Name, a, nil)
				if inFP8(a) {
					tr.Tolerance = func(*plan.Buffer) float64 { return weightRounding }
				}
				tr.Benchmark(b, rig, 2*(a.Dim+a.ValueDim))
			})
		}
	}
}
