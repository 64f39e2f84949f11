package attention

import (
	"bytes"
	"flag"
	"regexp"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

var repeats = flag.Int("repeats", 20, "runs of each kernel that must give the same bits")

// inEachType gives steps whose kernels keep their queries in registers.
func inEachType(t *testing.T) []*plan.Attention {
	t.Helper()
	long, short := shape(t, "causal grouped"), shape(t, "two-sided")
	return []*plan.Attention{inTF32(long), inTF32(short), short.Step(graph.BF16), short.FP8(graph.BF16, plan.DefaultPromote)}
}

// An arrival does not wait for loads from shared memory, so without a fence TMA may
// overwrite a stage that is still being read.
func TestQueriesAreReadBeforeTheirStageIsReleased(t *testing.T) {
	events := regexp.MustCompile(`LDSM|FENCE\.VIEW\.ASYNC|SYNCS\.ARRIVE`)
	for _, a := range inEachType(t) {
		built := kerneltest.Build(t, kerneltest.H100, families.MustRecipe(t, a, kerneltest.H100))
		loads, last := 0, ""
		for _, event := range events.FindAllString(kerneltest.SASS(t, built[len(built)-1]), -1) {
			if event == "LDSM" {
				loads++
			}
			if event == "SYNCS.ARRIVE" && last == "LDSM" {
				t.Errorf("%v, head size %d: an arrival follows load %d with no fence", a.Q.Buffer.DType, a.Dim, loads)
			}
			last = event
		}
		if loads == 0 {
			t.Errorf("%v, head size %d: the queries are not in registers", a.Q.Buffer.DType, a.Dim)
		}
	}
}

func TestRunsRepeatExactlyOnGPU(t *testing.T) {
	for _, rig := range []*kerneltest.Rig{kerneltest.OpenHopper(t), withFewSMs(kerneltest.OpenHopper(t))} {
		for _, a := range inEachType(t) {
			trialOf("", a, nil).Prepare(t, rig)
			recipe := families.MustRecipe(t, a, rig.GPU)
			run := func() []byte {
				rig.Run(recipe)
				return rig.Read(a.Out.Buffer).Bytes
			}
			first, differing := run(), 0
			for range *repeats {
				if !bytes.Equal(run(), first) {
					differing++
				}
			}
			if differing > 0 {
				t.Errorf("%v, head size %d, %d SMs: %d of %d runs differ from the first", a.Q.Buffer.DType, a.Dim, rig.GPU.SMs, differing, *repeats)
			}
		}
	}
}
