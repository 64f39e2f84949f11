package backward

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

// workspace is the Hopper path's share of the scratch memory, which is linear in the length.
type workspace struct {
	counters int // words from nextJob on that are cleared on each run

	nextJob, dqTickets, dkvTickets     kernel.Pointer
	stats, visitors, dqAccum, dkvAccum kernel.Pointer
}

func (t tiling) workspace(p problem, memory *scratch) workspace {
	const word, passes = 4, 2
	queryTiles, reducedKeyTiles := p.Batch*p.Heads*t.queryTiles(p), 0
	if t.jobHeads < p.group() {
		reducedKeyTiles = p.Batch * p.KVHeads * p.keyTiles()
	}
	var w workspace
	w.nextJob = memory.take(passes * word)
	w.dqTickets = memory.take(queryTiles * word)
	w.dkvTickets = memory.take(reducedKeyTiles * 2 * keyWarps * word)
	w.counters = (memory.bytes - w.nextJob.Bytes) / word
	w.stats = memory.take(queryTiles * t.statsBytes())
	w.visitors = memory.take(queryTiles * 2 * word)
	if p.keyTiles() == 1 {
		queryTiles = 0 // no dQ is reduced across blocks
	}
	w.dqAccum = memory.take(queryTiles * t.queryTile * p.width() * word)
	w.dkvAccum = memory.take(reducedKeyTiles * keyTile * (p.width() + p.valueWidth()) * word)
	return w
}

const tilingSource = `%s
struct Tiling : Grad {
  static constexpr int kWidth = %d, kValueWidth = %d, kJobHeads = %d, kRun = %d;
  static constexpr u64 kCounters = %d;
  static constexpr bool kDeterministic = %t, kHeadsInner = %t, kDiscard = %t;
};`

const prepareSource = `#include "sm90/attention_grad_prepare.cuh"
%s

extern "C" __global__ void __launch_bounds__(kPrepareThreads) attention_grad_prepare(
    const Elem* out, const Elem* dout, const Real* lse, Elem* dq, Real* dbias, RowStats<Tiling>* stats,
    Visitors* visitors, u32* counters, ` + mapParams + `) {
  prepare_rows<Tiling>(out, dout, lse, ` + mapInit + `, dq, dbias, stats, visitors, counters);
}
`

const passSource = `#include "sm90/attention_grad.cuh"
%s
struct Pass : Tiling {
  static constexpr bool kDK = %t, kDV = %t, kSwapping = %t;
  static constexpr int kKStages = %d, kVStages = %d, kQStages = %d, kDOutStages = %d, kDSStages = %d, kSharedBytes = %d;
};

extern "C" __global__ void __launch_bounds__(%d, 1) attention_grad_hopper(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap dout, Elem* dq, Elem* dk, Elem* dv, Real* dbias, const Visitors* visitors, const RowStats<Pass>* stats,
    u32* next_job, u32* dq_tickets, u32* dkv_tickets, float* dq_accum, float* dkv_accum,
    ` + mapParams + `, %s) {
  attention_grad<Pass>({q, k, v, dout, %s, ` + mapInit + `,
                        dq, dk, dv, dbias, visitors, stats, next_job, dq_tickets, dkv_tickets, dq_accum, dkv_accum});
}
`

func (t tiling) recipe(p problem, gpu arch.Arch) kernel.Recipe {
	const prepareRows, prepareThreads = 64, 256
	var memory scratch
	a := &p.Attention
	tileMap, launches := t.tileMap(p, &memory)
	at := t.workspace(p, &memory)
	common := fmt.Sprintf(tilingSource, p.source(t.grid), p.width(), p.valueWidth(), t.jobHeads, t.run, at.counters, p.Deterministic, t.headsInner, t.discard)
	launches = append(launches, kernel.Launch{
		Name:      "attention_grad_prepare",
		Source:    fmt.Sprintf(prepareSource, common),
		Grid:      [3]int{p.Batch * p.Heads * t.queryTiles(p) * t.queryTile / prepareRows},
		Block:     [3]int{prepareThreads},
		Dependent: true,
		Args: append([]kernel.Arg{
			p.out.Pointer(), p.dOut.Pointer(), kernel.At(p.LSE, 0), p.dq.Pointer(), p.dBias(), at.stats, at.visitors, at.nextJob,
		}, tileMap...),
	})
	for i, s := range t.passes(p, gpu) {
		threads := 3 * arch.WarpgroupThreads
		if s.dK {
			threads += arch.WarpgroupThreads
		}
		launches = append(launches, kernel.Launch{
			Name: "attention_grad_hopper",
			Source: fmt.Sprintf(passSource, common, s.dK, s.dV, s.swapping, s.k, s.v, s.q, s.dOut, s.dS, t.sharedBytes(p, s),
				threads, attention.OptionalParams(a), attention.OptionalInit(a)),
			Grid:        [3]int{min(t.jobs(p), gpu.SMs)},
			Block:       [3]int{threads},
			SharedBytes: t.sharedBytes(p, s),
			Dependent:   true,
			Args: p.args([]kernel.Arg{
				p.q.ClippedMap(a, t.queryTile), p.k.ClippedMap(a, keyTile), p.v.ClippedMap(a, keyTile), p.dOut.ClippedMap(a, t.queryTile),
				p.dq.Pointer(), p.dk.Pointer(), p.dv.Pointer(), p.dBias(), at.visitors, at.stats,
				kernel.Pointer{Bytes: at.nextJob.Bytes + 4*i}, at.dqTickets, at.dkvTickets, at.dqAccum, at.dkvAccum,
			}, tileMap),
		})
	}
	return p.repaired(kernel.Recipe{Launches: launches, Scratch: memory.bytes}, gpu)
}
