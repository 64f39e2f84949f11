package attention

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestSplitKernelsCompileWithoutSpills(t *testing.T) {
	for _, name := range []string{"B1", "everything"} {
		r := families.MustRecipe(t, shape(t, name).Step(graph.F32), kerneltest.H100)
		if got := at.LaunchNames(r); got != "split" {
			t.Errorf("%s has the launches %q", name, got)
		}
		kerneltest.Compile(t, kerneltest.H100, r)
	}
}

func TestSplitTilingsOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.OpenHopper(t))
	var trials []at.Trial
	for _, name := range []string{"causal grouped", "first rows empty", "everything", "padded window", "packed short", "gated"} {
		tr := trialOf(name, shape(t, name).Step(graph.F32), nil)
		for _, choice := range SplitTilings(tr.Step, rig.GPU, tr.Step.Queries, false) {
			tr.Recipes[choice.Name()] = kerneltest.MustRecipe(rig.GPU, func(s *codegen.Sequence) { choice.add(s, tr.Step) })
		}
		if tr.Rows = 400; tr.Step.Sequences != nil {
			tr = tr.Poisoned()
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}

func TestEndsOfFloat32OnGPU(t *testing.T) {
	rig := kerneltest.Open(t)
	var trials []at.Trial
	for _, tf32 := range []bool{false, true} {
		a := shape(t, "full").Step(graph.F32)
		if tf32 {
			a = inTF32(shape(t, "full"))
		}
		for name, inputs := range at.Extremes(a, plan.Heads{}) {
			tr := onBothPaths(t, rig.GPU, fmt.Sprint(name, " with TF32 ", tf32), a, inputs)
			tr.Rows = 200
			trials = append(trials, tr)
		}
	}
	at.Run(t, rig, trials)
}
