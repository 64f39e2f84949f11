package attngrad

import (
	"testing"

	at "github.com/fusegraph/fusegraph/backend/cuda/internal/attention/attentiontest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kerneltest"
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
