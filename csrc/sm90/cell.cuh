// One step of a recurrence: a small GEMM, whose epilogue combines the same unit of each of kParts runs of columns.
//
// Steps follow one another, so a step's latency is all its cost. A block brings its weights, which are contiguous along K,
// into shared memory while the step before it still runs. Then each warp reads its part of A from global memory straight into
// MMA fragments. An MMA may take K in any order, so a lane's fragments of both operands are 16 consecutive bytes of a chunk.
//
// A cluster has kRows rows and kTileUnits units. Its kSplitK blocks split K, and so do the warps of a block that
// kRowGroups × kColGroups leave over. Their sums are added in a fixed order, so results repeat exactly.
//
// Cfg and the epilogue are generated.
#pragma once
#include "common/absmax.cuh"
#include "common/bf16x6.cuh"
#include "common/grid.cuh"
#include "common/pack.cuh"
#include "sm80/mma.cuh"
#include "sm90/remote_store.cuh"

namespace cell {

constexpr u32 kWarps = 8, kThreads = 32 * kWarps;

FG_INLINE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// Fragment is a lane's 16 bytes of one row of a chunk.
struct alignas(16) Fragment {
  u32 word[4];
};

// read_fragment reads from the depth k on of a row, whose elements are kStride apart, with zeros from kK on.
// kRagged is false where the whole chunk lies before that.
template <u32 kK, u32 kStride, int kRun, bool kRagged, class T> FG_INLINE Fragment read_fragment(const T* row, u32 k) {
  constexpr int kCount = sizeof(Fragment) / sizeof(T);
  const auto pack = load_pack<kCount, kRun>(row, [=](int i) { return i32((!kRagged || k + i < kK ? k + i : 0) * kStride); });
  Fragment f;
  memcpy(&f, &pack, sizeof f);
  if constexpr (kRagged) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const u32 first = k + w * kCount / 4, last = first + kCount / 4 - 1;
      f.word[w] &= last < kK ? ~0u : first < kK ? 0xffffu : 0;
    }
  }
  return f;
}

// Multiplier adds the products of chunks: of 16 rows, which come as two fragments, by 8 columns. This one is for 16 bits.
template <class T, bool kTF32> struct Multiplier {
  using Operand = Fragment;
  static FG_INLINE Operand prepare(const Fragment& f) { return f; }
  static FG_INLINE void add(f32 (&sums)[4], const Operand& top, const Operand& bottom, const Operand& b) {
#pragma unroll
    for (int w = 0; w < 4; w += 2) add_16bit<T>(sums, {top.word[w], bottom.word[w], top.word[w + 1], bottom.word[w + 1]}, b.word[w], b.word[w + 1]);
  }
};

template <> struct Multiplier<f32, true> {
  using Operand = Fragment;
  static FG_INLINE Operand prepare(Fragment f) {
#pragma unroll
    for (u32& word : f.word) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return f;
  }
  static FG_INLINE void add(f32 (&sums)[4], const Operand& top, const Operand& bottom, const Operand& b) {
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(top.word[w]), "r"(bottom.word[w]), "r"(top.word[w + 1]), "r"(bottom.word[w + 1]), "r"(b.word[w]), "r"(b.word[w + 1]));
    }
  }
};

template <> struct Multiplier<f32, false> {
  struct Operand {
    u32 terms[kTerms][2];
  };
  static FG_INLINE Operand prepare(const Fragment& f) {
    Operand split;
#pragma unroll
    for (int i = 0; i < 2; ++i) split_pair(split.terms, i, __uint_as_float(f.word[2 * i]), __uint_as_float(f.word[2 * i + 1]));
    return split;
  }
  static FG_INLINE void add(f32 (&sums)[4], const Operand& top, const Operand& bottom, const Operand& b) {
    f32 part[4] = {};
#pragma unroll
    for (int i = 0; i < kTermProducts; ++i) {
      const auto [left, right] = term_product(i);
      add_16bit<bf16>(part, {top.terms[left][0], bottom.terms[left][0], top.terms[left][1], bottom.terms[left][1]}, b.terms[right][0], b.terms[right][1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(part[i], kPartScale, sums[i]);
      asm volatile("" : "+f"(sums[i]));  // or the compiler puts these off, and keeps every part
    }
  }
};

template <class Cfg> struct Block {
  using Elem = typename Cfg::Elem;
  using Core = Multiplier<Elem, Cfg::kTF32>;
  static constexpr bool kSplitsFloats = kSame<Elem, f32> && !Cfg::kTF32;
  static constexpr u32 kLaneDepth = sizeof(Fragment) / sizeof(Elem), kChunkDepth = 4 * kLaneDepth;
  static constexpr u32 kSlices = kWarps / Cfg::kRowGroups / Cfg::kColGroups;
  // A block has kChunks, and a warp every kSlices-th of those.
  static constexpr u32 kChunks = ceil_div(Cfg::kK, kChunkDepth * Cfg::kSplitK), kSteps = ceil_div(kChunks, kSlices);
  // A warp has kDown × kAcross MMA tiles. The tile's column c is the unit c % kTileUnits of the part c / kTileUnits.
  static constexpr u32 kDown = Cfg::kRows / Cfg::kRowGroups / 16, kAcross = ceil_div(Cfg::kParts * Cfg::kTileUnits, 8 * Cfg::kColGroups);
  static constexpr u32 kCols = 8 * kAcross * Cfg::kColGroups, kPitch = kCols | 8;  // which spreads a warp's stores over the banks
  static constexpr u32 kOwnRows = Cfg::kRows / Cfg::kSplitK, kRowTiles = ceil_div(Cfg::kM, Cfg::kRows);
  // So many steps' fragments of A are on their way at once. A step that splits floats takes longer than a load.
  static constexpr u32 kAhead = kSplitsFloats ? 1 : least(kSteps, kDown > 1 ? 2u : 6u);

  struct Shared {
    union {
      Fragment weights[kChunks][kCols / 8][32];
      f32 slices[kSlices][Cfg::kRows][kPitch];
    };
    Barrier landed;
    // The sums of each block of the cluster, for the rows that this one finishes.
    alignas(16) f32 blocks[Cfg::kSplitK][kOwnRows][kPitch];
  };
  static constexpr u32 kUnused = Cfg::kSplitK > 1 ? 0 : sizeof(Shared::blocks);
  static_assert(sizeof(Shared) - kUnused <= Cfg::kSharedBytes, "the launch gives too little shared memory");

  const Elem *a, *b;
  Shared& shared = shared_storage<Shared>();
  const u32 rank = blockIdx.x % Cfg::kSplitK, tile = blockIdx.x / Cfg::kSplitK;
  const u32 first_row = tile % kRowTiles * Cfg::kRows, first_unit = tile / kRowTiles * Cfg::kTileUnits;
  const u32 warp = warp_id(), slice = warp % kSlices;
  const u32 warp_row = warp / kSlices % Cfg::kRowGroups * kDown * 16, warp_tile = warp / kSlices / Cfg::kRowGroups * kAcross;

  FG_INLINE u32 depth_of(u32 chunk) const { return (rank * kChunks + chunk) * kChunkDepth + lane_id() % 4 * kLaneDepth; }

  // Rows and units beyond the last repeat it. Their sums are never used.
  FG_INLINE const Elem* row_of_a(u32 row) const { return a + i64(Cfg::kM % Cfg::kRows ? min(row, Cfg::kM - 1) : row) * Cfg::kRowStride; }
  FG_INLINE const Elem* column_of_b(u32 part, u32 unit) const {
    return b + i32((min(part, Cfg::kParts - 1) * Cfg::kUnits + min(unit, Cfg::kUnits - 1)) * Cfg::kWeightStride);
  }

  FG_INLINE void copy_weights() const {
#pragma unroll
    for (u32 t = 0; t < kCols / 8; ++t) {
      const u32 col = 8 * t + lane_id() / 4;
      const Elem* from = column_of_b(col / Cfg::kTileUnits, first_unit + col % Cfg::kTileUnits);
#pragma unroll 1
      for (u32 chunk = (warp + kWarps - t * kChunks % kWarps) % kWarps; chunk < kChunks; chunk += kWarps) {
        Fragment& to = shared.weights[chunk][t][lane_id()];
        const u32 k = depth_of(chunk);
        if constexpr (Cfg::kWeightRun == kLaneDepth) {
          const u32 bytes = min(Cfg::kK - min(k, Cfg::kK), kLaneDepth) * sizeof(Elem);
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&to)), "l"(from + (bytes ? k : 0)), "r"(bytes) : "memory");
        } else {
          to = read_fragment<Cfg::kK, 1, Cfg::kWeightRun, true>(from, k);
        }
      }
    }
  }

  using Rows = Fragment[2 * kDown];
  using Sums = f32[kDown][kAcross][4];

  FG_INLINE bool has_step(u32 step) const { return (step + 1) * kSlices <= kChunks || step * kSlices + slice < kChunks; }

  FG_INLINE void read_rows(Rows& rows, u32 step) const {
    if (!has_step(step)) return;
    const u32 k = depth_of(step * kSlices + slice);
    const bool ragged = ((Cfg::kSplitK - 1) * kChunks + least((step + 1) * kSlices, kChunks)) * kChunkDepth > Cfg::kK;
#pragma unroll
    for (u32 i = 0; i < 2 * kDown; ++i) {
      const u32 top = first_row + warp_row + lane_id() / 4;
      const Elem* row = Cfg::kM % Cfg::kRows ? row_of_a(top + 8 * i) : row_of_a(top) + 8 * i * Cfg::kRowStride;
      if (Cfg::kM <= 8 && i > 0) rows[i] = {};
      else if (ragged) rows[i] = read_fragment<Cfg::kK, Cfg::kDepthStride, Cfg::kRun, true>(row, k);
      else rows[i] = read_fragment<Cfg::kK, Cfg::kDepthStride, Cfg::kRun, false>(row, k);
    }
  }

  // multiply_step also starts on the rows of a later step, in the same registers.
  FG_INLINE void multiply_step(Sums& sums, Rows& rows, u32 step) const {
    if (!has_step(step)) return;
    typename Core::Operand left[2 * kDown];
#pragma unroll
    for (u32 i = 0; i < 2 * kDown; ++i) left[i] = Core::prepare(rows[i]);
    if (step + kAhead < kSteps) read_rows(rows, step + kAhead);
#pragma unroll
    for (u32 j = 0; j < kAcross; ++j) {
      const auto right = Core::prepare(shared.weights[step * kSlices + slice][warp_tile + j][lane_id()]);
#pragma unroll
      for (u32 i = 0; i < kDown; ++i) Core::add(sums[i][j], left[2 * i], left[2 * i + 1], right);
    }
  }

  // multiply leaves each slice's sums in shared memory. It calls meanwhile once A needs fewer registers.
  template <class F> FG_INLINE void multiply(F meanwhile) const {
    Rows rows[kAhead];
#pragma unroll
    for (u32 step = 0; step < kAhead; ++step) read_rows(rows[step], step);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    Sums sums = {};
#pragma unroll kSplitsFloats ? 1 : kSteps
    for (u32 step = 0; step < kSteps; ++step) {
      multiply_step(sums, rows[step % kAhead], step);
      if (!kSplitsFloats && step + kAhead == kSteps) meanwhile();
    }
    if constexpr (kSplitsFloats) meanwhile();
    __syncthreads();  // the sums take the place of the weights
#pragma unroll
    for (u32 i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (u32 j = 0; j < kAcross; ++j) {
        const f32* pair = sums[i / 2][j] + i % 2 * 2;
        reinterpret_cast<float2&>(shared.slices[slice][warp_row + 8 * i + lane_id() / 4][8 * (warp_tile + j) + lane_id() % 4 * 2]) = {pair[0], pair[1]};
      }
    }
    __syncthreads();
  }

  template <int kWidth, u32 kCount, u32 kHeight> static FG_INLINE Pack<f32, kWidth> total(const f32 (&terms)[kCount][kHeight][kPitch], u32 row, u32 col) {
    const auto at = [=](int i) { return col + i; };
    auto sum = load_pack<kWidth, kWidth>(terms[0][row], at);
#pragma unroll
    for (u32 n = 1; n < kCount; ++n) {
      const auto term = load_pack<kWidth, kWidth>(terms[n][row], at);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum.element[i] += term.element[i];
    }
    return sum;
  }

  // exchange sends each row of the block's sums to the block that finishes it, and waits for its own rows.
  FG_INLINE void exchange() const {
    constexpr u32 kQuads = kCols / 4;
#pragma unroll
    for (u32 n = 0; n < ceil_div(Cfg::kRows * kQuads, kThreads); ++n) {
      const u32 quad = n * kThreads + threadIdx.x, row = quad / kQuads, col = quad % kQuads * 4;
      if (row < Cfg::kRows) store_in_block(shared_address(&shared.blocks[rank][row % kOwnRows][col]), total<4>(shared.slices, row, col).element, shared.landed, row / kOwnRows);
    }
    shared.landed.template wait<true>(0);
  }

  // repair multiplies again, in float32, where BF16x6 has left a sum infinite or NaN.
  template <int kWidth> FG_INLINE void repair(Pack<f32, kWidth> (&sums)[Cfg::kParts], u32 row, u32 unit) const {
    u32 spoiled = 0;
#pragma unroll
    for (u32 i = 0; i < Cfg::kParts * kWidth; ++i) spoiled |= u32(!isfinite(sums[i / kWidth].element[i % kWidth])) << i;
    for (; spoiled != 0; spoiled &= spoiled - 1) {
      const u32 which = __ffs(spoiled) - 1;
      const f32 *left = row_of_a(row), *right = column_of_b(which / kWidth, unit + which % kWidth);
      f32 sum = 0;
#pragma unroll 4
      for (u32 k = 0; k < Cfg::kK; ++k) sum = fmaf(left[i32(k * Cfg::kDepthStride)], right[k], sum);
#pragma unroll
      for (u32 i = 0; i < Cfg::kParts * kWidth; ++i) {
        f32& to = sums[i / kWidth].element[i % kWidth];
        to = i == which ? sum : to;
      }
    }
  }

  // at_site calls f(the row and unit in the block's part of the tile, those in the cell) if that pack of the epilogue exists.
  template <int kWidth, class F> FG_INLINE void at_site(u32 pack, F f) const {
    constexpr u32 kRowPacks = Cfg::kTileUnits / kWidth;
    const u32 own_row = pack / kRowPacks, own_unit = pack % kRowPacks * kWidth, row = first_row + rank * kOwnRows + own_row, unit = first_unit + own_unit;
    if (own_row < kOwnRows && row < Cfg::kM && unit < Cfg::kUnits) f(own_row, own_unit, row, unit);
  }

  // The next grid starts only once this one has waited. So a step that depends on this one may read the same weights at once.
  template <class Make> FG_INLINE void run(Make make_epilogue) const {
    if constexpr (Cfg::kEarly) copy_weights();
    if constexpr (Cfg::kSplitK > 1) {
      if (threadIdx.x == 0) shared.landed.init(1), shared.landed.arrive_expecting(Cfg::kRows * kCols * sizeof(f32));
      publish_barriers<Cfg::kSplitK>();
    }
    follow_prior_grid();
    if constexpr (!Cfg::kEarly) copy_weights();

    const auto epilogue = make_epilogue();
    using Epilogue = decltype(make_epilogue());
    constexpr int kWidth = Epilogue::kWidth;
    typename Epilogue::Loaded in;
    const auto load = [&](u32, u32, u32 row, u32 unit) { epilogue.load_others(in, row, unit); };
    multiply([&] { at_site<kWidth>(threadIdx.x, load); });
    if constexpr (Cfg::kSplitK > 1) exchange();
    Amaxes<Epilogue> amaxes;
#pragma unroll 1
    for (u32 pack = threadIdx.x; pack < least(kOwnRows, Cfg::kM) * Cfg::kTileUnits / kWidth; pack += kThreads) {
      if (pack >= kThreads) at_site<kWidth>(pack, load);
      at_site<kWidth>(pack, [&](u32 own_row, u32 own_unit, u32 row, u32 unit) {
        Pack<f32, kWidth> sums[Cfg::kParts];
#pragma unroll
        for (u32 part = 0; part < Cfg::kParts; ++part) {
          const u32 col = part * Cfg::kTileUnits + own_unit;
          sums[part] = Cfg::kSplitK > 1 ? total<kWidth>(shared.blocks, own_row, col) : total<kWidth>(shared.slices, own_row, col);
        }
        if constexpr (kSplitsFloats) repair(sums, row, unit);
        Epilogue::set_sums(in, sums);
        const auto out = epilogue.compute(in, row, unit);
        epilogue.store(out, row, unit);
        amaxes.add(out);
      });
    }
    amaxes.store_by_blocks(epilogue);
  }
};

}  // namespace cell
