// Loops that follow the GEMMs of sm90/skinny.cuh and reduce each head of a result, as a cast to FP8 does.
//
// A head's columns may lie in several blocks. Each draws a ticket when it has stored a box of them, and
// whichever draws the last runs the loop on that head. So no block waits for another.
//
// A Member's Sequel is generated as a Heads with these added, or is a NoSequel:
//
//   Body body;                                              the loop, with a row for each head of each row
//   kLanes                                                  the threads that share one of those
//   Indices indices_of(row) const                           where overwrites put a row
//   void finish(const Results&, Indices, row, head, col)    its stores
#pragma once
#include "sm90/skinny_prologue.cuh"

namespace skinny {

struct NoSequel {
  static constexpr u32 kHeads = 0;
};

template <u32 Count> struct Heads {
  static constexpr u32 kHeads = Count;
  u32* tickets;  // one for each, in the step's tally
};

// run_head gives each of kM rows kLanes threads of a warp.
template <u32 kM, class Sequel> FG_INLINE void run_head(const Sequel& sequel, u32 head) {
  using Body = decltype(sequel.body);
  constexpr u32 kLanes = Sequel::kLanes;
  const bool inside = threadIdx.x % kLanes * Body::kWidth < Body::kCols;
  const u32 col = inside ? threadIdx.x % kLanes * Body::kWidth : 0;
#pragma unroll 1
  for (u32 first = warp_id() * (32 / kLanes); first < kM; first += kThreads / kLanes) {
    const u32 own = first + lane_id() / kLanes, row = least(own, kM - 1), at = row * Sequel::kHeads + head;
    const auto loaded = sequel.body.load(at, col);
    const auto indices = sequel.indices_of(row);
    f32 reduced[Body::kReductions] = {};
#pragma unroll
    for (int stage = 0; stage < Body::kStages; ++stage) {
      const auto out = sequel.body.compute(loaded, at, col, nullptr, nullptr, reduced);
#pragma unroll
      for (int k = 0; k < Body::kReductions; ++k) {
        if (Body::stage(k) != stage) continue;
        const Fold how = Body::fold_of(k);
        f32 x = how == Fold::kSum ? 0 : lowest<f32>();
#pragma unroll
        for (int i = 0; i < Body::kWidth; ++i) x = inside ? fold(how, x, out.row_term[k][i]) : x;
        Team<kLanes, 1, kThreads>::post(how, x, static_cast<f32*>(nullptr));
        reduced[k] = x;
      }
    }
    if (inside && own < kM) sequel.finish(sequel.body.compute(loaded, at, col, nullptr, nullptr, reduced), indices, row, head, col);
  }
}

// run_sequels follows the stores of the tile that starts at first_unit. `last` is in shared memory.
template <class Cfg, class... Members> FG_INLINE void run_sequels(u32 first_unit, u32& last, const Members&... members) {
  // visit calls f(sequel, head) if a box of the tile has one.
  const auto visit = [&](u32 box, auto f) {
    const u32 unit = first_unit + box / Cfg::kHalves;
    const auto in = [&]<class Member>(const Member& member) {
      if constexpr (decltype(member.sequel)::kHeads > 0) {
        const u32 col = member.column(unit, box % Cfg::kHalves);
        if (member.has(unit) && col < Member::kCols) f(member.sequel, col / decltype(member.sequel.body)::kCols);
      }
    };
    (in(members), ...);
  };
  constexpr u32 kBoxes = Cfg::kTileCols / Cfg::kBoxCols;
  u32 *ticket = nullptr, tickets = 0;
  if (lane_id() < kBoxes) {
    visit(lane_id(), [&](const auto& sequel, u32 head) {
      ticket = sequel.tickets + head, tickets = decltype(sequel.body)::kCols / Cfg::kBoxCols * Cfg::kSplitK;
    });
  }
  if (!__any_sync(~0u, ticket != nullptr)) return;
  meet();
  if (warp_id() == 0) {
    __threadfence();
    const u32 boxes = __ballot_sync(~0u, ticket && atomicInc(ticket, tickets - 1) == tickets - 1);
    __threadfence();
    if (lane_id() == 0) last = boxes;
  }
  meet();
#pragma unroll 1
  for (u32 boxes = last; boxes; boxes &= boxes - 1) {
    visit(__ffs(boxes) - 1, [](const auto& sequel, u32 head) { run_head<Cfg::kM>(sequel, head); });
  }
}

}  // namespace skinny
