package attention

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// What a consumer's thread needs beside its fragments so as not to spill, by feature.
const (
	baseRegisters      = 32 // addresses and the softmax
	biasRegisters      = 8
	dropoutRegisters   = 40
	keyWalkRegisters   = 12 // where the tiles to visit are only known at run time
	scoreRegisters     = 24
	heldQueryRegisters = 8
)

// registerShares divides an SM's registers among the threads of t's warpgroups, as setmaxnreg does.
func (t tiling) registerShares() (producer, consumer int) {
	const grain, fewest, most = 8, 24, 240
	warpgroups := 1 + t.consumers
	total := arch.RegistersPerSM / (warpgroups * arch.WarpgroupThreads) / grain * grain * warpgroups
	consumer = min((total-fewest)/t.consumers/grain*grain, most)
	return total - t.consumers*consumer, consumer
}

// fragmentRegisters is a thread's share of a consumer's rows by cols elements of the given size.
func fragmentRegisters(cols, size int) int {
	return consumerRows * cols * size / 4 / arch.WarpgroupThreads
}

// queryRegisters is what it takes to hold the queries, in whole wgmma steps of 32 bytes.
func queryRegisters(a *plan.Attention) int {
	return fragmentRegisters(codegen.RoundUp(a.Dim*a.Q.Buffer.DType.Size(), 32), 1) + heldQueryRegisters
}

// spareRegisters is what a consumer has left after its scores, weights and accumulators.
func (t tiling) spareRegisters(a *plan.Attention) int {
	scores, accumulators := fragmentRegisters(t.keys, 4), fragmentRegisters(t.valueCols(a), 4)
	used := baseRegisters + scores + fragmentRegisters(t.keys, a.Q.Buffer.DType.Size()) + accumulators
	if t.promoteTiles > 0 && !t.sliced {
		used += accumulators
	}
	if a.Bias.Buffer != nil {
		used += biasRegisters + scores
	}
	if a.Dropout.Scale != 0 {
		used += dropoutRegisters
	}
	if a.Sequences != nil || SkipsTiles(a) {
		used += keyWalkRegisters
	}
	if a.Score != nil {
		used += scoreRegisters + scores*loadsByKey(a.Score)
	}
	_, budget := t.registerShares()
	return budget - used
}
