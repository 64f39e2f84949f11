// Warpgroup MMA: D (64 × N, float) += A (64 × 16) · B (16 × N), in
// bf16 or f16, for N = 16, 32, ... 256.
//
//   wgmma_begin(d);
//   for (k = 0; k < K; k += 16) wgmma<bf16>(d, a.k_major(m0, k), b.mn_major(k, 0), k > 0);
//   wgmma_commit();
//   wgmma_wait<0>(d);
//
// D is `float d[N/2]`. In warp w of the warpgroup, lane l holds in d[i] the
// element at row 16w + l/4 + 8(i/2%2) and column 8(i/4) + 2(l%4) + i%2.
//
// A in registers is four pairs in the same arrangement, so columns 16j to 16j+15
// of one MMA's D are the next one's A as a[i] = pack2(d[8j+2i], d[8j+2i+1]).
//
// In FP8, wgmma<TA, TB> sums over 32 elements, and both operands run along K. A in
// registers then has in a[i] row 16w + l/4 + 8(i%2), columns 16(i/2) + 4(l%4) to
// that plus 3. The accumulators keep only 14 bits, and are rounded towards zero.
//
// wgmma<f32> multiplies in TF32, and so ignores each operand's last 13 bits. It sums
// over 8 elements, and both operands run along K. A in registers has in a[i] row
// 16w + l/4 + 8(i%2), column 4(i/2) + l%4.
#pragma once
#include "common/threads.cuh"
#include "sm90/wgmma_shapes.cuh"

// Major says which axis of an operand is contiguous in shared memory: the summed
// axis K, or the other one (M for A, N for B).
enum class Major { kK, kMN };

// Operand is a wgmma descriptor. Its upper half is constant: the swizzle, which is
// as wide as a row, and the distance from one group of eight rows to the next.
template <Major kMajor, int kRowBytes = 128> struct Operand {
  static_assert(kRowBytes == 128 || kRowBytes == 64 || kRowBytes == 32);
  static constexpr int kTransposed = kMajor == Major::kMN;
  static constexpr u32 kUpper = (kRowBytes == 128 ? 1u : kRowBytes == 64 ? 2u : 3u) << 30 | 8 * kRowBytes / 16;
  u32 bits;

  // In a cluster the upper bits of a shared address hold the block's rank.
  static FG_INLINE Operand at(u32 base, u32 offset, u32 panel_stride = 16) {
    return {(base & 0x3ffff) / 16 + (offset / 16 + (panel_stride / 16 << 16))};
  }
};

constexpr int kPanelCols = 64, kPanelRowBytes = 128;

// SwizzledTile is a matrix of 16-bit elements in shared memory, Rows high, as TMA
// writes it with the 128-byte swizzle. It is cut into panels of 64 columns, one
// after another, each a TMA box of {64, Rows}. In a panel a row takes 128 bytes,
// and its 16-byte piece c lies at place c ^ (row % 8). The tile starts on a
// 1024-byte boundary.
template <int Rows> struct SwizzledTile {
  static_assert(Rows % 8 == 0);
  static constexpr u32 kPanelBytes = Rows * kPanelRowBytes;
  u32 base;  // a shared address

  FG_INLINE u32 panel(u32 index) const { return base + index * kPanelBytes; }

  // at is the address of an element.
  FG_INLINE u32 at(u32 row, u32 col) const {
    return panel(col / kPanelCols) + row * kPanelRowBytes + (col % kPanelCols * 2 ^ row % 8 * 16);
  }

  // fragment is this lane's address for load_matrices or store_matrices on the
  // 16 × 16 block at (row, col), with the registers arranged as wgmma's A.
  FG_INLINE u32 fragment(u32 row, u32 col) const { return at(row + lane_id() % 16, col + lane_id() / 16 * 8); }

  // k_major is the operand at (mn, k) of a tile whose rows run along M or N and
  // whose columns run along K. mn is a multiple of 8, and k of 16.
  FG_INLINE Operand<Major::kK> k_major(u32 mn, u32 k) const {
    return Operand<Major::kK>::at(base, k / kPanelCols * kPanelBytes + mn * kPanelRowBytes + k % kPanelCols * 2);
  }

  // mn_major is the operand at (k, mn) of a tile whose rows run along K and whose
  // columns run along M or N. k is a multiple of 16, and mn of 64.
  FG_INLINE Operand<Major::kMN> mn_major(u32 k, u32 mn) const {
    return Operand<Major::kMN>::at(base, mn / kPanelCols * kPanelBytes + k * kPanelRowBytes, kPanelBytes);
  }
};

// ByteTile is the same with columns that count bytes, for elements of 8 or 32 bits.
// Each panel is a TMA box of Cols bytes by Rows, with a swizzle of Cols bytes.
template <int Rows, int Cols = 128> struct ByteTile {
  static_assert(Rows % 8 == 0);
  static constexpr u32 kPanelBytes = Rows * Cols;
  u32 base;

  FG_INLINE u32 panel(u32 index) const { return base + index * kPanelBytes; }

  FG_INLINE u32 at(u32 row, u32 col) const { return panel(col / Cols) + row * Cols + (col % Cols ^ row % 8 / (128 / Cols) * 16); }

  // fragment is for the 16 × 32 block at (row, col).
  FG_INLINE u32 fragment(u32 row, u32 col) const { return at(row + lane_id() % 16, col + lane_id() / 16 * 16); }

  // mn is a multiple of 8, and k of 32.
  FG_INLINE Operand<Major::kK, Cols> k_major(u32 mn, u32 k) const {
    return Operand<Major::kK, Cols>::at(base, k / Cols * kPanelBytes + mn * Cols + k % Cols);
  }
};

// pin keeps the compiler from moving uses of registers across this point, since
// it cannot see that wgmma reads and writes them later than it is issued.
FG_INLINE void pin(float& r) { asm volatile("" : "+f"(r)::"memory"); }
FG_INLINE void pin(u32& r) { asm volatile("" : "+r"(r)::"memory"); }
template <class R, int N> FG_INLINE void pin(R (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(r[i]);
}

// wgmma_begin goes before a run of MMAs. Pass it the accumulators and
// register operands that ordinary code has touched.
template <class... R> FG_INLINE void wgmma_begin(R&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// wgmma_commit closes a group of MMAs.
FG_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// wgmma_wait returns when all but this warp's latest Pending groups are done,
// and until then they read their operands. Pass it the accumulators to be read next.
template <int Pending, class... R> FG_INLINE void wgmma_wait(R&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(registers), ...);
}

// wgmma starts d = a·b, or d += a·b if add is set.
template <class TA, class TB = TA, int N, Major A, int RowA, Major B, int RowB>
FG_INLINE void wgmma(float (&d)[N], Operand<A, RowA> a, Operand<B, RowB> b, bool add = true) {
  static_assert(sizeof(TA) == 2 ? kSame<TA, TB> : sizeof(TB) == sizeof(TA) && A == Major::kK && B == Major::kK);
  WgmmaShape<2 * N>::template shared<TA, TB, decltype(a), decltype(b)>(d, a.bits, b.bits, add);
}

template <class TA, class TB = TA, int N, Major B, int RowB>
FG_INLINE void wgmma(float (&d)[N], const u32 (&a)[4], Operand<B, RowB> b, bool add = true) {
  static_assert(sizeof(TA) == 2 ? kSame<TA, TB> : sizeof(TB) == sizeof(TA) && B == Major::kK);
  WgmmaShape<2 * N>::template registers<TA, TB, decltype(b)>(d, a, b.bits, add);
}
