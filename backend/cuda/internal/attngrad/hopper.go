package attngrad

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/attention"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// scratch lays out the Hopper path's memory, which is linear in the length.
type scratch struct {
	bytes, counters int

	// The counters come first, and are cleared on each run.
	nextJob, queryCounts, keyCounts kernel.Pointer
	stats, querySums, keySums       kernel.Pointer
}

func (s *scratch) take(bytes int) kernel.Pointer {
	at := kernel.Pointer{Bytes: s.bytes}
	s.bytes += roundUp(bytes, plan.Align)
	return at
}

func (t tiling) scratch(p problem) scratch {
	const word, passes = 4, 2
	queryTiles, relayedKeyTiles := p.Batch*p.Heads*t.queryTiles(p), 0
	if t.jobHeads < p.group() {
		relayedKeyTiles = p.Batch * p.KVHeads * p.keyTiles()
	}
	var s scratch
	s.nextJob = s.take(passes * word)
	s.queryCounts = s.take(queryTiles * word)
	s.keyCounts = s.take(relayedKeyTiles * 2 * keyWarps * word)
	s.counters = s.bytes / word
	s.stats = s.take(queryTiles * t.statsBytes())
	if p.keyTiles() == 1 {
		queryTiles = 0 // nothing is relayed
	}
	s.querySums = s.take(queryTiles * t.queryTile * p.width() * word)
	s.keySums = s.take(relayedKeyTiles * keyTile * (p.width() + p.valueWidth()) * word)
	return s
}

const tilingSource = `%s
struct Tiling : Grad {
  static constexpr int kWidth = %d, kValueWidth = %d, kQueryTile = %d, kShift = %d, kQueryTiles = %d, kKeyTiles = %d;
  static constexpr int kJobHeads = %d, kRun = %d;
  static constexpr u64 kCounters = %d;
  static constexpr bool kDeterministic = %t, kHeadsInner = %t, kDiscard = %t, kSkip = %t;
};`

const prepareSource = `#include "attention_grad_prepare.cuh"
%s

extern "C" __global__ void __launch_bounds__(kPrepareThreads) attention_grad_prepare(
    const Elem* out, const Elem* dout, const Real* lse, Elem* dq, RowStats<Tiling>* stats, u32* counters) {
  prepare_rows<Tiling>(out, dout, lse, dq, stats, counters);
}
`

const passSource = `#include "attention_grad_hopper.cuh"
%s
struct Pass : Tiling {
  static constexpr bool kDK = %t, kDV = %t, kSwapping = %t;
  static constexpr int kKStages = %d, kVStages = %d, kQStages = %d, kDOutStages = %d, kDSStages = %d, kSharedBytes = %d;
};

extern "C" __global__ void __launch_bounds__(%d, 1) attention_grad_hopper(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap dout, Elem* dq, Elem* dk, Elem* dv, const RowStats<Pass>* stats,
    u32* next_job, u32* query_counts, u32* key_counts, float* query_sums, float* key_sums,
    ` + optionalParams + `) {
  attention_grad<Pass>({q, k, v, dout, scale, bias, random, dq, dk, dv, stats, next_job, query_counts, key_counts, query_sums, key_sums});
}
`

func (t tiling) recipe(p problem, gpu kernel.GPU) kernel.Recipe {
	const prepareRows, prepareThreads, warpgroupThreads = 64, 256, 128
	at := t.scratch(p)
	common := fmt.Sprintf(tilingSource, p.source(), p.width(), p.valueWidth(), t.queryTile, t.shift, t.queryTiles(p), p.keyTiles(),
		t.jobHeads, t.run, at.counters, p.Deterministic, t.headsInner, t.discard, t.skip)
	r := kernel.Recipe{Scratch: at.bytes, Launches: []kernel.Launch{{
		Name:     "attention_grad_prepare",
		Source:   fmt.Sprintf(prepareSource, common),
		Grid:     [3]int{p.Batch * p.Heads * t.queryTiles(p) * t.queryTile / prepareRows},
		Block:    [3]int{prepareThreads},
		Overlaps: true,
		Args:     []kernel.Arg{p.out.Pointer(), p.dOut.Pointer(), kernel.At(p.LSE, 0), p.dq.Pointer(), at.stats, at.nextJob},
	}}}
	for i, s := range t.passes(p, gpu) {
		threads := 3 * warpgroupThreads
		if s.dK {
			threads += warpgroupThreads
		}
		r.Launches = append(r.Launches, kernel.Launch{
			Name:        "attention_grad_hopper",
			Source:      fmt.Sprintf(passSource, common, s.dK, s.dV, s.swapping, s.k, s.v, s.q, s.dOut, s.dS, t.sharedBytes(p, s), threads),
			Grid:        [3]int{min(t.jobs(p), gpu.SMs)},
			Block:       [3]int{threads},
			SharedBytes: t.sharedBytes(p, s),
			Overlaps:    true,
			Args: append([]kernel.Arg{
				p.q.Map(t.queryTile), p.k.Map(keyTile), p.v.Map(keyTile), p.dOut.Map(t.queryTile),
				p.dq.Pointer(), p.dk.Pointer(), p.dv.Pointer(), at.stats,
				kernel.Pointer{Bytes: at.nextJob.Bytes + 4*i}, at.queryCounts, at.keyCounts, at.querySums, at.keySums,
			}, attention.OptionalArgs(&p.Attention)...),
		})
	}
	return r
}
