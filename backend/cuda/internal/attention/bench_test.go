package attention

import (
	"fmt"
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/attention/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
)

// BenchmarkForward checks each kernel on sampled rows, and reports its median
// time with a cold L2. The rate counts visible pairs only.
func BenchmarkForward(b *testing.B) {
	for _, c := range at.Benchmarks {
		for _, elem := range []graph.DType{graph.BF16, graph.F32} {
			b.Run(fmt.Sprint(c.Name, "/", elem), func(b *testing.B) {
				rig, a := kerneltest.Open(b), c.Step(elem)
				recipe := mustRecipe(b, a, rig.GPU)
				tr := trial{name: c.Name, step: a, recipes: map[string]kernel.Recipe{"chosen": recipe}}
				tr.verify(b, rig, "chosen", tr.prepare(b, rig, 64))
				took := rig.Time(recipe)
				b.ReportMetric(float64(took.Nanoseconds()), "ns/op")
				b.ReportMetric(float64(at.Pairs(a)*2*(a.Dim+a.ValueDim))/took.Seconds()/1e12, "TFLOP/s")
			})
		}
	}
}
