package attention

import (
	"cmp"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// ranked lists the Hopper tilings of a by estimated time, the least first.
func ranked(a *plan.Attention, gpu arch.Arch) []tiling {
	all, cycles := tilings(a, gpu), map[tiling]float64{}
	for _, t := range all {
		cycles[t] = t.cycles(a)
	}
	slices.SortStableFunc(all, func(t, u tiling) int { return cmp.Compare(cycles[t], cycles[u]) })
	return all
}

// tilings lists the ways in which the Hopper kernel can run a.
func tilings(a *plan.Attention, gpu arch.Arch) []tiling {
	o := OperandsOf(a)
	if !gpu.WGMMA || Draws(a.Score) || !o.Q.Mappable() || !o.K.Mappable() || !o.V.Mappable() || !o.Out.Mappable() ||
		!suitsCores(a) ||
		a.Batch*a.Heads*tilesOf(a.Queries, consumerRows) > math.MaxInt32 {
		return nil
	}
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

// suitsCores reports whether wgmma takes a's types. In TF32 it does not serve a step that keeps its LSE:
// the backward kernel rounds Q and K in another way, so large scores would not match that LSE.
func suitsCores(a *plan.Attention) bool {
	if a.K.Buffer.DType.IsFP8() {
		return suitsFP8Cores(a)
	}
	return a.K.Buffer.DType.Size() == 2 || a.TF32 && a.LSE == nil
}

// widths gives a block each width of tile, and in FP8 each way to promote.
func (t tiling) widths(a *plan.Attention) []tiling {
	var all []tiling
	if !inFP8(a) {
		for t.keys = 32; t.keys <= 160; t.keys += 16 { // wider tiles fit, but run no faster
			all = append(all, t)
		}
		return all
	}
	for t.keys = 32; t.keys <= min(cmp.Or(a.Promote, 256), 256); t.keys += 32 {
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
	for consumers := 1; consumers <= 3; consumers++ {
		t := tiling{consumers: consumers, packedHeads: 1}
		if a.Heads/a.KVHeads%consumers == 0 {
			t.packedHeads = consumers
		}
		all = append(all, t)
		if t.packedHeads < consumers && a.Sequences == nil && !SkipsTiles(a) && !turnsValues(a) {
			t.skewed = true
			all = append(all, t)
		}
	}
	return all
}

// fitted spends the registers and shared memory that t's tiles leave, and
// reports whether they fit at all.
func (t tiling) fitted(a *plan.Attention, gpu arch.Arch) (tiling, bool) {
	const maxBoxRows, maxDropoutKeys, maxStages = 256, 128, 3
	t.stages, t.earlyScores = 2, t.keys/2
	if t.consumers == 2 && a.ValueDim <= 128 { // the output product is then done halfway through the softmax
		t.earlyScores /= 2
	}
	if inFP8(a) && a.ValueDim <= 128 { // and in FP8 before it starts
		t.earlyScores = 0
	}
	spare := t.spareRegisters(a)
	if spare < 0 || t.sharedBytes(a) > gpu.SharedBytes || t.keys+t.skew() > maxBoxRows ||
		a.Dropout.Scale != 0 && t.keys > maxDropoutKeys {
		return t, false
	}
	t.queriesInRegisters = spare >= paddedTo(a.Dim*a.Q.Buffer.DType.Size(), 32)/8+8
	if t.stagedOutput = a.Out.Buffer.DType.Size() == 2; t.sharedBytes(a) > gpu.SharedBytes {
		t.stagedOutput = false
	}
	// Skew goes with narrow bands, which memory bounds, and there a deeper ring is slower.
	if t.stages = maxStages; t.skewed || t.sharedBytes(a) > gpu.SharedBytes {
		t.stages = 2
	}
	return t, true
}

// spareRegisters is what a consumer has left after its scores, weights and sums,
// and after as many for addresses and the softmax as keep it from spilling.
func (t tiling) spareRegisters(a *plan.Attention) int {
	spare := 240
	if t.consumers == 3 {
		spare = 160
	}
	sums := t.valueCols(a) / 2
	spare -= t.keys/2 + t.keys*a.Q.Buffer.DType.Size()/8 + sums + 32
	if t.promoteTiles > 0 && !t.sliced {
		spare -= sums
	}
	if a.Bias.Buffer != nil {
		spare -= t.keys/2 + 8
	}
	if a.Dropout.Scale != 0 {
		spare -= 40
	}
	if a.Sequences != nil || SkipsTiles(a) {
		spare -= 12
	}
	if a.Score != nil {
		spare -= 24 + t.keys/2*loadsByKey(a.Score)
	}
	return spare
}

// cycles estimates the kernel's time. A step lasts as long as the slowest of the
// tensor cores, the units that take the softmax, one warpgroup's own chain of
// work, and the loads. The constants are fitted to timings on an H100.
func (t tiling) cycles(a *plan.Attention) float64 {
	keys, consumers := float64(t.keys), float64(t.consumers)
	scores, sums := keys*float64(paddedTo(a.Dim, 16))/32, keys*float64(t.valueCols(a))/32
	if !t.queriesInRegisters { // reading them again for few keys is bound by shared memory
		scores *= max(1, 0.5+40/keys)
	}
	slowness := float64(a.Q.Buffer.DType.Size()) / 2
	scores, sums = scores*slowness, sums*slowness
	softmax, perItem := 11*keys, 1500.0
	if inFP8(a) {
		if t.promoteTiles > 0 {
			softmax += float64(a.ValueDim / t.promoteTiles)
		}
		if t.sliced {
			softmax += 0.6 * sums
		}
	}
	if a.Bias.Buffer != nil || a.Score != nil {
		softmax += 10 * keys
	}
	if a.Dropout.Scale != 0 {
		softmax += 18 * float64(paddedTo(t.keys, 32))
	}
	if !t.stagedOutput {
		perItem += 1400
	}
	tensor, scalar := consumers*(scores+sums+40), consumers*(0.47*softmax+150)
	step := max(max(tensor, scalar)+0.15*min(tensor, scalar), scores+0.4*sums+softmax+350, float64(t.stageBytes(a))/48)
	return step * (t.mostSteps(a, perItem/step) + 1)
}
