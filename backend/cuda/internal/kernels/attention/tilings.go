package attention

import (
	"cmp"
	"errors"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	minTileKeys    = 32
	maxTileKeys    = 160 // wider tiles fit, but run no faster
	maxDropoutKeys = 128 // a thread keeps a row's mask in one word
	maxConsumers   = 4

	minStages, maxStages = 2, 3
)

// rankedTilings lists the ways in which the Hopper kernel can run a, the fastest first, or says why there is none.
func rankedTilings(a *plan.Attention, gpu arch.Arch) ([]tiling, error) {
	if err := checkHopper(a, gpu); err != nil {
		return nil, err
	}
	all := tilings(a, gpu)
	if len(all) == 0 {
		return nil, errors.New("no tile fits the registers and shared memory")
	}
	return kernel.Rank(all, func(t tiling) float64 { return t.cycles(a, gpu) }), nil
}

// tilings lists the ways in which the Hopper kernel can run a, which has passed checkHopper.
func tilings(a *plan.Attention, gpu arch.Arch) []tiling {
	var all []tiling
	for _, block := range blockShapes(a) {
		for _, t := range block.widths(a) {
			if t, ok := t.fitted(a, gpu); ok {
				all = append(all, t.scheduled(a, gpu))
			}
		}
	}
	return all
}

// widths gives a block each width of tile, and in FP8 each way to promote.
func (t tiling) widths(a *plan.Attention) []tiling {
	var all []tiling
	if !inFP8(a) {
		for t.keys = minTileKeys; t.keys <= maxTileKeys; t.keys += 16 {
			all = append(all, t)
		}
		return all
	}
	for t.keys = minTileKeys; t.keys <= min(cmp.Or(a.Promote, arch.MaxBoxRows), arch.MaxBoxRows); t.keys += plan.Block {
		t.promoteTiles, t.sliced = a.Promote/t.keys, false
		if all = append(all, t); a.Promote != 0 && panelBytes%t.keys == 0 {
			t.promoteTiles, t.sliced = 1, true
			all = append(all, t)
		}
	}
	return all
}

// blockShapes lists the ways to share a block among its warpgroups.
func blockShapes(a *plan.Attention) []tiling {
	var all []tiling
	most := maxConsumers
	if a.Q.Buffer.DType.Size() != 2 || a.Bias.Buffer != nil || a.Score != nil || a.Dropout.Scale != 0 {
		most-- // these need more registers than so many would have
	}
	for consumers := 1; consumers <= most; consumers++ {
		t := tiling{consumers: consumers, packedHeads: 1}
		if a.Heads/a.KVHeads%consumers == 0 {
			t.packedHeads = consumers
		}
		all = append(all, t)
		// Memory bounds a narrow band, so a fourth warpgroup gains nothing under skew.
		if t.packedHeads < consumers && consumers < maxConsumers && a.Sequences == nil && !SkipsTiles(a) && !transposesValues(a) {
			t.skewed = true
			all = append(all, t)
		}
	}
	return all
}

// fitted spends the registers and shared memory that t's tiles leave, and
// reports whether they fit at all.
func (t tiling) fitted(a *plan.Attention, gpu arch.Arch) (tiling, bool) {
	const shortPV = 128 // the most columns of values whose GEMM ends during the softmax
	t.stages, t.earlyScores = minStages, t.keys/2
	if t.consumers%2 == 0 && a.ValueDim <= shortPV { // the PV GEMM is then done halfway through the softmax
		t.earlyScores /= 2
	}
	if inFP8(a) && a.ValueDim <= shortPV { // and in FP8 before it starts
		t.earlyScores = 0
	}
	spare := t.spareRegisters(a)
	if spare < 0 || t.sharedBytes(a) > gpu.SharedBytes || t.keys+t.skew() > arch.MaxBoxRows ||
		a.Dropout.Scale != 0 && t.keys > maxDropoutKeys {
		return t, false
	}
	t.queriesInRegisters = spare >= queryRegisters(a)
	if t.stagedOutput = a.Out.Buffer.DType.Size() == 2; t.sharedBytes(a) > gpu.SharedBytes {
		t.stagedOutput = false
	}
	// Skew goes with narrow bands, which memory bounds, and there a deeper ring is slower.
	if t.stages = maxStages; t.skewed || t.sharedBytes(a) > gpu.SharedBytes {
		t.stages = minStages
	}
	return t, true
}
