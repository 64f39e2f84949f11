package attention

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// l2Share is how many bytes of keys and values may be in use at once. Each half
// of the H100's 50 MB cache keeps its own copy, and queries and outputs pass through.
const l2Share = 16 << 20

func (t tiling) bundles(a *plan.Attention) int { return a.Batch * a.Heads / t.packedHeads }

func (t tiling) items(a *plan.Attention) int { return t.bundles(a) * tilesOf(a.Queries, t.rows()) }

// scheduled sets the number of teams, and the largest section that fits in L2.
func (t tiling) scheduled(a *plan.Attention, gpu kernel.GPU) tiling {
	t.teams = min(gpu.SMs/t.cluster, t.items(a))
	bytes := min(a.Keys, a.Hi-a.Lo+t.rows()) * (a.Dim + a.ValueDim) * 2
	sharers := a.Heads / a.KVHeads / t.packedHeads
	t.section = min(max(l2Share/max(bytes, 1), 1)*sharers, t.bundles(a))
	for t.bundles(a)%t.section != 0 {
		t.section--
	}
	return t
}

// tilesAt is the number of tiles of keys in the item that starts at a query.
// It and mostSteps mirror attention_schedule.cuh.
func (t tiling) tilesAt(a *plan.Attention, query int) int {
	first := max(query+a.Lo, -t.skew()) &^ 7
	end := min(min(query+t.rows()-t.skew(), a.Queries)+a.Hi, a.Keys)
	return max(tilesOf(end-first, t.keys), 1)
}

// mostSteps is the number of tiles that the busiest team takes, where starting
// an item counts as perItem more.
func (t tiling) mostSteps(a *plan.Attention, perItem float64) float64 {
	const evenAfter = 16 // rounds, from which on the mean is near enough
	items, rowTiles := t.items(a), tilesOf(a.Queries, t.rows())
	if items > evenAfter*t.teams {
		samples, sum := min(rowTiles, 256), 0
		for s := range samples {
			sum += t.tilesAt(a, (2*s+1)*rowTiles/(2*samples)*t.rows())
		}
		return (float64(sum)/float64(samples) + perItem) * float64(items) / float64(t.teams)
	}
	steps, sections := make([]float64, t.teams), t.bundles(a)/t.section
	for i := range items {
		team, tile := i%t.teams, i/t.section%rowTiles
		if i/t.teams%2 == 1 {
			team = t.teams - 1 - team
		}
		if (sections-i/(t.section*rowTiles))%2 == 1 {
			tile = rowTiles - 1 - tile
		}
		steps[team] += float64(t.tilesAt(a, tile*t.rows())) + perItem
	}
	return slices.Max(steps)
}
