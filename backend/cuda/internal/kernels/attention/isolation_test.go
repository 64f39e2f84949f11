package attention

import (
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
)

func TestSequencesAreIsolatedOnGPU(t *testing.T) {
	rig := withFewSMs(kerneltest.Open(t))
	var trials []at.Trial
	add := func(tr at.Trial) { trials = append(trials, tr.Poisoned()) }
	for i, name := range []string{"padded", "packed", "padded window", "packed short"} {
		c := shape(t, name)
		add(onBothPaths(t, rig.GPU, name, c.Step([]graph.DType{graph.BF16, graph.F16}[i/2]), nil))
		add(onOnePath(t, rig.GPU, name, c.Step([]graph.DType{graph.F64, graph.F32}[i/2]), nil))
		add(onOnePath(t, rig.GPU, name+" in TF32", inTF32(c), nil))
		add(onOnePath(t, rig.GPU, name+" through a cache", c.FP8Cache(graph.BF16), nil))
		a := c.FP8(graph.BF16, 128)
		add(onOnePath(t, rig.GPU, name, a, exactWeights(a)))
	}
	at.Run(t, rig, trials)
}
