// A step's two fault words: the row of the first bad index plus one, and that index.
#pragma once
#include "common/types.cuh"

// report_row may be called by any number of threads. The first word only falls, and whoever
// sees it change writes the second again, so the two agree in the end.
FG_INLINE void report_row(const i64* indices, u64 row, i64* fault) {
  u64* first = reinterpret_cast<u64*>(fault);
  atomicCAS(first, 0ull, row + 1);
  for (u64 named = 0, least; (least = min(atomicMin(first, row + 1), row + 1)) != named; named = least) {
    atomicExch(first + 1, u64(indices[least - 1]));
    __threadfence();
  }
}
