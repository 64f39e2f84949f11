package attention

import (
	"fmt"
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// withRowDescales builds the step as WithPrecision(FP8) does.
func withRowDescales(c plantest.Attention) *plan.Attention {
	a, cache := withManyDescales(c), c.FP8Cache(graph.BF16)
	a.DescaleK, a.DescaleV = cache.DescaleK, cache.DescaleV
	return a
}

func TestRowDescalesAreAlignedUnlessSequencesArePacked(t *testing.T) {
	r := families.MustRecipe(t, withRowDescales(shape(t, "padded")), kerneltest.H100)
	if got, want := at.LaunchNames(r), "align transpose_values hopper redo_spread"; got != want {
		t.Errorf("got the launches %q, want %q", got, want)
	}
	packed := families.MustRecipe(t, withRowDescales(shape(t, "packed")), kerneltest.H100)
	if got, want := at.LaunchNames(packed), "widen widen widen hopper repair_output"; got != want {
		t.Errorf("got the launches %q, want %q", got, want)
	}
	kerneltest.Compile(t, kerneltest.H100, r)
}

// In the first head one row has a huge descale. Its codes are zeros, since the error
// is relative to the largest result.
func TestRowDescalesOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	for _, name := range []string{"causal grouped", "padded window", "window of wide heads"} {
		for _, outlier := range []string{"none", "key", "value"} {
			c := shape(t, name)
			c.Layout = plantest.BSHD
			a := withRowDescales(c)
			exact := exactWeights(a)
			a.Scale *= 1.5 // which exactWeights expects of K's descale
			trials = append(trials, onOnePath(t, rig.GPU, fmt.Sprint(name, " with the outlier ", outlier), a, func(m plantest.Memory) {
				exact(m)
				for i := range a.DescaleQ.Buffer.Len {
					m.Tensor(a.DescaleQ.Buffer).Set(i, 0.75)
				}
				for i := range a.DescaleK.Buffer.Len {
					m.Tensor(a.DescaleK.Buffer).Set(i, float64(1+i%3%2))
					m.Tensor(a.DescaleV.Buffer).Set(i, float64(int(1)<<(i%5)))
				}
				if outlier == "none" {
					return
				}
				codes, descale := a.K, a.DescaleK
				if outlier == "value" {
					codes, descale = a.V, a.DescaleV
				}
				for batch := range a.Batch {
					m.Tensor(descale.Buffer).Set(descale.At(batch, 0, a.Keys/3, 0), 0x1p20)
					for col := range a.Dim {
						m.Tensor(codes.Buffer).Set(codes.At(batch, 0, a.Keys/3, col), 0)
					}
				}
			}))
		}
	}
	at.Run(t, rig, trials)
}
