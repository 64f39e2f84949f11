package attention

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// inTF32 gives c as inference asks for it.
func inTF32(c plantest.Attention) *plan.Attention {
	c.LSE = false
	a := c.Step(graph.F32)
	a.TF32 = true
	return a
}

func TestTF32KernelsCompileWithoutSpills(t *testing.T) {
	for _, name := range []string{"B1", "B2", "A3", "packed", "everything"} {
		r := families.MustRecipe(t, inTF32(shape(t, name)), kerneltest.H100)
		if b := kerneltest.Compile(t, kerneltest.H100, r); !strings.Contains(kerneltest.SASS(t, b[1]), ".F32.TF32") {
			t.Errorf("%s has no TF32 wgmma", name)
		}
	}
}

func TestTF32WithAnLSEIsPortable(t *testing.T) {
	a := shape(t, "full").Step(graph.F32)
	a.TF32 = true
	if got := at.LaunchNames(families.MustRecipe(t, a, kerneltest.H100)); got != "portable" {
		t.Errorf("got the launches %q", got)
	}
}

func TestTF32OnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	for _, c := range slices.Concat(shapes, features) {
		trials = append(trials, onOnePath(t, rig.GPU, c.Name, inTF32(c), nil))
	}
	for _, scale := range []float64{0, -0.125} {
		a := inTF32(shape(t, "narrow keys"))
		a.Scale = scale
		trials = append(trials, onBothPaths(t, rig.GPU, fmt.Sprint("scale ", scale), a, nil))
	}
	for _, name := range []string{"causal grouped", "first rows empty", "everything"} {
		a := shape(t, name).Step(graph.F32)
		a.TF32 = true
		trials = append(trials, onOnePath(t, rig.GPU, name+" with an LSE", a, nil))
	}
	for _, name := range []string{"two-sided", "causal grouped"} {
		tr := trialOf(name, inTF32(shape(t, name)), nil)
		for i, choice := range tilings(tr.Step, rig.GPU) {
			if rig.GPU.WGMMA && i%2 == 1 {
				tr.Recipes[fmt.Sprintf("%+v", choice)] = kerneltest.MustRecipe(rig.GPU, func(s *codegen.Sequence) { choice.add(s, tr.Step) })
			}
		}
		trials = append(trials, tr)
	}
	at.Run(t, rig, trials)
}
