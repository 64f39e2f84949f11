// The tiles of shared memory that portable attention kernels fill with cp.async.
#pragma once
#include "common/threads.cuh"

// PaddedTile holds Rows × Cols elements, Cols a multiple of 16. The padding puts
// the rows that a warp reads together in different banks: GEMMs sum along a
// row if Along is set, and down a column otherwise.
template <class T, int Rows, int Cols, bool Along> struct alignas(16) PaddedTile {
  static constexpr int kCols = Cols, kVector = 16 / sizeof(T);
  T at[Rows][Cols + (Along ? 8 : kVector)];

  // fetch starts the block's copy from a matrix of rows × cols elements with the
  // strides S, and fills the rest with zeros. Width is that of the whole operand.
  template <class S, int Width, int Threads> FG_INLINE void fetch(const T* from, int rows, int cols) {
    constexpr int kStep = S::kAligned >= kVector && Width % kVector == 0 ? kVector : 1, kAcross = Cols / kStep;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < Rows * kAcross; i += Threads) {
      const int row = i / kAcross, col = i % kAcross * kStep;
      const bool inside = row < rows && col < cols;
      const T* source = inside ? from + row * S::kRow + col : from;
      if constexpr (kStep * sizeof(T) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&at[row][col])), "l"(source), "r"(inside ? 16 : 0) : "memory");
      } else {
        at[row][col] = inside ? *source : T{};
      }
    }
  }
};

// await_fetches returns when every tile that the block has asked for has arrived.
FG_INLINE void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}
