package backward

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

// workspace is the Hopper path's share of the scratch memory, which is linear in the length.
type workspace struct {
	counters int // words from nextJob on that are cleared on each run

	nextJob, dqTickets, dkvTickets     kernel.Pointer
	stats, visitors, dqAccum, dkvAccum kernel.Pointer
}

func (t tiling) workspace(s *codegen.Sequence, p problem) workspace {
	const word, passes = 4, 2
	queryTiles, reducedKeyTiles := p.Batch*p.Heads*t.queryTiles(p), 0
	if t.jobHeads < p.group() {
		reducedKeyTiles = p.Batch * p.KVHeads * p.keyTiles()
	}
	var w workspace
	w.nextJob = s.Reserve(passes * word)
	w.dqTickets = s.Reserve(queryTiles * word)
	w.dkvTickets = s.Reserve(reducedKeyTiles * 2 * keyWarps * word)
	w.stats = s.Reserve(queryTiles * t.statsBytes())
	w.counters = (w.stats.Bytes - w.nextJob.Bytes) / word
	w.visitors = s.Reserve(queryTiles * 2 * word)
	if p.keyTiles() == 1 {
		queryTiles = 0 // no dQ is reduced across blocks
	}
	w.dqAccum = s.Reserve(queryTiles * t.queryTile * p.width() * word)
	w.dkvAccum = s.Reserve(reducedKeyTiles * keyTile * (p.width() + p.valueWidth()) * word)
	return w
}

const tilingSource = `struct Tiling : Grad {
  static constexpr int kWidth = %d, kValueWidth = %d, kJobHeads = %d, kRun = %d, kSection = %d;
  static constexpr u64 kCounters = %d;
  static constexpr bool kDeterministic = %t, kHeadsInner = %t, kDiscard = %t, kAscending = %t;
};
`

const passSource = `struct Pass : Tiling {
  static constexpr bool kDK = %t, kDV = %t, kSwapping = %t;
  static constexpr int kKStages = %d, kVStages = %d, kQStages = %d, kDOutStages = %d, kDSStages = %d, kSharedBytes = %d;
};
`

// hopperStep is what the launches of one step share.
type hopperStep struct {
	problem
	tiling  tiling
	at      workspace
	tileMap []codegen.Param
}

func (t tiling) add(s *codegen.Sequence, p problem) {
	h := hopperStep{problem: p, tiling: t, tileMap: t.tileMap(s, p), at: t.workspace(s, p)}
	s.Add(h.prepareKernel())
	for i, pass := range t.passes(p, s.GPU) {
		s.Add(h.passKernel(i, pass, s.GPU))
	}
	p.repair(s)
}

func (h hopperStep) definitions() string {
	t := h.tiling
	return h.source(t.grid) + fmt.Sprintf(tilingSource, h.width(), h.valueWidth(), t.jobHeads, t.run, t.section, h.at.counters, h.Deterministic, t.headsInner, t.discard, t.ascending)
}

// prepareKernel is FlashAttention's preprocessing.
func (h hopperStep) prepareKernel() codegen.Kernel {
	const rows, threads = 64, 256 // kPrepareRows and kPrepareThreads
	k := codegen.Kernel{
		Name: "attention_grad_prepare", Header: "sm90/attention_grad_prepare.cuh", Definitions: h.definitions(),
		Blocks: h.Batch * h.Heads * h.tiling.queryTiles(h.problem) * h.tiling.queryTile / rows, Threads: threads, SkeletonWaits: true,
	}
	reads := attention.Bind(&k, append(h.outputs(), codegen.In("lse", h.LSE))...)
	writes := attention.Bind(&k, h.dq.Out("dq"), h.dBias(), attention.Param("RowStats<Tiling>*", "stats", h.at.stats),
		attention.Param("Visitors*", "visitors", h.at.visitors), attention.Param("u32*", "counters", h.at.nextJob))
	k.Statements = codegen.Call("prepare_rows<Tiling>", reads, codegen.Braces(attention.Bind(&k, h.tileMap...)), writes)
	return k
}

// passKernel is the main kernel of pass number i, which draws jobs from a counter of its own.
func (h hopperStep) passKernel(i int, s pass, gpu arch.Arch) codegen.Kernel {
	t, a, shared := h.tiling, &h.Attention, h.tiling.sharedBytes(h.problem, s)
	k := codegen.Kernel{
		Name: "attention_grad_hopper", Header: "sm90/attention_grad.cuh",
		Definitions: h.definitions() + fmt.Sprintf(passSource, s.dK, s.dV, s.swapping, s.k, s.v, s.q, s.dOut, s.dS, shared),
		Blocks:      min(t.jobs(h.problem), gpu.SMs), Threads: arch.WarpgroupThreads + keyWarps*arch.WarpSize, Resident: 1,
		SharedBytes: shared, SkeletonWaits: true,
	}
	if s.dK {
		k.Threads += arch.WarpgroupThreads // for dQ
	}
	maps := attention.Bind(&k, attention.MapParam("q", h.q.ClippedMap(a, t.queryTile)), attention.MapParam("k", h.k.ClippedMap(a, keyTile)),
		attention.MapParam("v", h.v.ClippedMap(a, keyTile)), attention.MapParam("dout", h.dOut.ClippedMap(a, t.queryTile)))
	pointers := attention.Bind(&k, append(h.gradients(), h.dBias(),
		attention.Param("const Visitors*", "visitors", h.at.visitors), attention.Param("const RowStats<Pass>*", "stats", h.at.stats),
		attention.Param("u32*", "next_job", kernel.Pointer{Bytes: h.at.nextJob.Bytes + 4*i}),
		attention.Param("u32*", "dq_tickets", h.at.dqTickets), attention.Param("u32*", "dkv_tickets", h.at.dkvTickets),
		attention.Param("float*", "dq_accum", h.at.dqAccum), attention.Param("float*", "dkv_accum", h.at.dkvAccum))...)
	tileMap := codegen.Braces(attention.Bind(&k, h.tileMap...))
	k.Statements = codegen.Call("attention_grad<Pass>", codegen.Braces(maps, attention.BindOptional(&k, a), tileMap, pointers))
	return k
}
