package attention

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// cycles estimates the kernel's time. A step lasts as long as the slowest of the tensor
// cores, the units that take the softmax, one warpgroup's own chain of work, and the loads.
func (t tiling) cycles(a *plan.Attention, gpu arch.Arch) float64 {
	c, consumers := gpu.Attention, float64(t.consumers)
	qk, pv := t.gemmCycles(a, gpu)
	softmax := t.softmaxCycles(a, c)
	if t.sliced {
		softmax += c.SlicedPVShare * pv
	}
	tensor, scalar := consumers*(qk+pv+c.IssueCycles), consumers*(c.SoftmaxShare*softmax+c.SoftmaxPerStep)
	chain := qk + c.ChainPVShare*pv + softmax + c.ChainPerStep
	loads := float64(t.stageBytes(a)) / c.LoadBytesPerCycle
	busy := max(tensor, scalar)
	if t.consumers < maxConsumers {
		busy += c.Contention * min(tensor, scalar)
	}
	step := max(busy, chain, loads)

	perItem := c.PerItem
	if !t.stagedOutput {
		perItem += c.DirectStore
	}
	return step * (t.mostSteps(a, perItem/step) + 1)
}

// gemmCycles is the time of one warpgroup's two GEMMs on a tile.
func (t tiling) gemmCycles(a *plan.Attention, gpu arch.Arch) (qk, pv float64) {
	flopsPerCycle := gpu.FlopsPerCycle * 2 / float64(a.Q.Buffer.DType.Size())
	qk = float64(2*consumerRows*t.keys*codegen.RoundUp(a.Dim, 16)) / flopsPerCycle
	pv = float64(2*consumerRows*t.keys*t.valueCols(a)) / flopsPerCycle
	if c := gpu.Attention; !t.queriesInRegisters { // reading them again for few keys is bound by shared memory
		qk *= max(1, c.QReloadShare+c.QReloadKeys/float64(t.keys))
	}
	return qk, pv
}

// softmaxCycles is the time of one warpgroup's work on a tile outside the tensor cores.
func (t tiling) softmaxCycles(a *plan.Attention, c arch.AttentionCost) float64 {
	cycles := c.SoftmaxPerKey * float64(t.keys)
	if t.promoteTiles > 0 {
		cycles += c.PromotePerColumn * float64(a.ValueDim/t.promoteTiles)
	}
	if a.Bias.Buffer != nil || a.Score != nil {
		cycles += c.ModifierPerKey * float64(t.keys)
	}
	if a.Dropout.Scale != 0 {
		const keysPerDraw = 32 // the four threads of a row draw eight each
		cycles += c.DropoutPerKey * float64(codegen.RoundUp(t.keys, keysPerDraw))
	}
	return cycles
}
