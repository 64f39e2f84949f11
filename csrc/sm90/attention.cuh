// Flash attention for Hopper, in bf16, f16, TF32 or E4M3, with persistent blocks.
//
//   warpgroup 0   three threads load queries, keys and values by TMA  (sm90/attention_producer.cuh)
//   the others    the QK GEMM, the softmax and the PV GEMM            (sm90/attention_consumer.cuh)
#pragma once
#include "sm90/attention_consumer.cuh"
#include "sm90/attention_producer.cuh"

template <class P, class T>
FG_INLINE void hopper_attention(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Output<P>& output,
                                const Optional<P>& optional) {
  static_assert(sizeof(HopperShared<P, T>) == T::kSharedBytes);
  auto& shared = shared_storage<HopperShared<P, T>>();
  if (threadIdx.x == 0) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v), prefetch_map(output.map);
    shared.key_ring.init(4 * T::kConsumers);
    shared.value_ring.init(4 * T::kConsumers);
    for (auto& ring : shared.query_ring) ring.init(4);
  }
  publish_barriers();
  wait_for_prior_grid();
  allow_next_grid();

  if (warpgroup_id() == 0) {
    if constexpr (T::kConsumers > 1) release_registers<T::kProducerRegisters>();
    const u32 warp = warp_id();
    if (warp == 3 && blockIdx.x == 0) check_sequences(optional);
    if (elect_one()) {
      if (warp == 0) load_queries(shared, q, optional);
      if (warp == 1) load_tiles<P, T, Feed::kKeys>(shared.keys, shared.key_ring, k, optional);
      if (warp == 2) load_tiles<P, T, Feed::kValues>(shared.values, shared.value_ring, v, optional);
    }
  } else {
    if constexpr (T::kConsumers > 1) claim_registers<T::kConsumerRegisters>();
    Consumer<P, T>(shared, optional).run(output);
  }
}
