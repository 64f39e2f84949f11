// What the float32 backward pass needs of each query's softmax.
//
// The LSE and delta = dOut · Out would do in exact arithmetic. But they are rounded otherwise than the weights and the
// gradients that they meet, so a row of dS would not sum to zero, and what all keys have in common would leak into dQ.
// A first sweep therefore finds both again, from the very products that the other sweeps form.
#pragma once
#include "common/attention_fragment.cuh"

FG_INLINE f32 relative_weight(f32 score, f32 row_max) { return exponential((score - row_max) * kLog2E); }

struct alignas(16) QueryStats {
  f32 row_max, normalizer, delta, delta_rest;

  FG_INLINE f32 weight(f32 score) const { return relative_weight(score, row_max) * normalizer; }
  FG_INLINE f32 centered(f32 of_weight) const { return of_weight - delta - delta_rest; }
};

// RunningStats sums a thread's share of a row.
struct RunningStats {
  f32 delta, row_max = -0x1.fffffep127f;
  f64 weights = 0, rests = 0;  // relative to row_max

  // add takes the scores of a fragment's upper (0) or lower (1) row, and their weights' gradients less delta.
  template <int Count> FG_INLINE void add(const f32 (&scores)[Count], const f32 (&centered)[Count], int half) {
    f32 top = row_max, sum = 0, rest = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) top = half_of(i) == half ? fmax(top, scores[i]) : top;
    lift(top);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (half_of(i) == half) sum += relative_weight(scores[i], top), rest += relative_weight(scores[i], top) * centered[i];
    }
    weights += sum, rests += rest;
  }

  // finish joins the four threads of a row. A sink is a score whose weight has no gradient.
  FG_INLINE QueryStats finish(f32 sink) {
    f32 top = fmax(row_max, sink);
#pragma unroll
    for (int lanes = 1; lanes <= 2; lanes *= 2) top = fmax(top, __shfl_xor_sync(kAllLanes, top, lanes));
    lift(top);
#pragma unroll
    for (int lanes = 1; lanes <= 2; lanes *= 2) weights += __shfl_xor_sync(kAllLanes, weights, lanes), rests += __shfl_xor_sync(kAllLanes, rests, lanes);
    if (sink != -infinity<f32>()) weights += relative_weight(sink, top), rests -= relative_weight(sink, top) * delta;
    const f32 normalizer = weights == 0 ? 0 : 1 / f32(weights);
    return {top, normalizer, delta, f32(rests) * normalizer};
  }

 private:
  FG_INLINE void lift(f32 top) {
    const f64 rescale = relative_weight(row_max, top);
    weights *= rescale, rests *= rescale, row_max = top;
  }
};
