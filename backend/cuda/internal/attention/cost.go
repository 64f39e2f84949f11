package attention

import (
	"cmp"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// ranked lists the Hopper tilings of a by estimated time, the least first.
func ranked(a *plan.Attention, gpu kernel.GPU) []tiling {
	all, cycles := tilings(a, gpu), map[tiling]float64{}
	for _, t := range all {
		cycles[t] = t.cycles(a)
	}
	slices.SortStableFunc(all, func(t, u tiling) int { return cmp.Compare(cycles[t], cycles[u]) })
	return all
}

// tilings lists the ways in which the Hopper kernel can run a.
func tilings(a *plan.Attention, gpu kernel.GPU) []tiling {
	o := OperandsOf(a)
	if !gpu.Hopper || !o.Q.Mappable() || !o.K.Mappable() || !o.V.Mappable() || !o.Out.Mappable() ||
		a.Batch*a.Heads*tilesOf(a.Queries, consumerRows) > math.MaxInt32 {
		return nil
	}
	var all []tiling
	for _, team := range teams(a) {
		for team.keys = 32; team.keys <= 192; team.keys += 16 {
			if t, ok := team.fitted(a, gpu); ok {
				all = append(all, t.scheduled(a, gpu))
			}
		}
	}
	return all
}

// teams lists the shapes of a team, each with as many heads packed as divide it.
func teams(a *plan.Attention) []tiling {
	var all []tiling
	for _, t := range []tiling{{consumers: 1, cluster: 1}, {consumers: 2, cluster: 1}, {consumers: 3, cluster: 1}, {consumers: 2, cluster: 2}} {
		members := t.consumers * t.cluster
		for t.packedHeads = members; members%t.packedHeads != 0 || a.Heads/a.KVHeads%t.packedHeads != 0; {
			t.packedHeads--
		}
		t.takesTurns = t.consumers > 1
		all = append(all, t)
		if t.packedHeads < members {
			t.skewed = true
			all = append(all, t)
		}
	}
	return all
}

// fitted spends the registers and shared memory that t's tiles leave, and
// reports whether they fit at all.
func (t tiling) fitted(a *plan.Attention, gpu kernel.GPU) (tiling, bool) {
	const maxBoxRows, maxDropoutKeys, maxStages = 256, 128, 3
	t.stages = 2
	spare := t.spareRegisters(a)
	if spare < 0 || t.sharedBytes(a) > gpu.SharedBytes || (t.keys+t.skew())/t.cluster > maxBoxRows ||
		a.Dropout.Scale != 0 && t.keys > maxDropoutKeys {
		return t, false
	}
	t.queriesInRegisters = spare >= paddedTo(a.Dim, 16)/4+8
	if t.stagedOutput = true; t.sharedBytes(a) > gpu.SharedBytes {
		t.stagedOutput = false
	}
	if t.stages = maxStages; t.sharedBytes(a) > gpu.SharedBytes {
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
	spare -= t.keys/2 + t.keys/4 + paddedTo(a.ValueDim, 16)/2 + 32
	if a.Bias.Buffer != nil {
		spare -= t.keys/2 + 8
	}
	if a.Dropout.Scale != 0 {
		spare -= 40
	}
	return spare
}

// cycles estimates the kernel's time.
func (t tiling) cycles(a *plan.Attention) float64 {
	keys, consumers := float64(t.keys), float64(t.consumers)
	scores, sums := keys*float64(paddedTo(a.Dim, 16))/32, keys*float64(paddedTo(a.ValueDim, 16))/32
	softmax := 4.5*keys + 100
	loads := float64(t.stageBytes(a)) / float64(t.cluster) / 40
	step := max(consumers*(scores+sums+40), consumers*softmax, scores+max(sums, softmax)+2*keys+200, loads) + 0.1*loads
	return step * (t.mostSteps(a, 400/step) + 1)
}
