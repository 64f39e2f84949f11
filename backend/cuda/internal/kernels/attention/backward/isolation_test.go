package backward

import (
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

func TestSequencesAreIsolatedOnGPU(t *testing.T) {
	var trials []at.Trial
	rig := kerneltest.Open(t)
	for _, tr := range extraTrials(t, rig.GPU) {
		if tr.Step.Sequences != nil {
			trials = append(trials, tr.Poisoned())
		}
	}
	at.Run(t, rig, trials)
}
