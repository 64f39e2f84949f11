// The loss of a classifier, and its gradient. A block takes one row of logits, and passes over it twice: for its
// largest element and its sum of exponentials, and then to write dy·(softmax - target), perhaps over the logits.
// The first kKept packs of the row are all asked for at once, and stay in shared memory. The others come twice, the second time from L2.
//
// X is generated: it gives the type Real, the row's length kCols, the strides between rows, kSmoothing, kThreads,
// kKept, and kWidth, the elements of a pack, on which every row is aligned.
#pragma once
#include "common/elementwise.cuh"
#include "common/fault.cuh"
#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/threads.cuh"

// check_labels reports the first label that is kSize or more, or below kLeast.
template <i64 kCount, i64 kLeast, i64 kSize> FG_INLINE void check_labels(const i64* labels, i64* copy, i64* fault) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= kCount) return;
  const i64 label = copy[row] = labels[row];
  if (label < kLeast || label >= kSize) report_row(labels, row, fault);
}

// across_block folds a value of each thread, and gives all of them the result.
template <int kThreads, class Real, class F> FG_INLINE Real across_block(Real x, Real (&cells)[kThreads / 32], F fold) {
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) x = fold(x, __shfl_xor_sync(~0u, x, apart));
  if (lane_id() == 0) cells[threadIdx.x / 32] = x;
  __syncthreads();
  x = cells[lane_id() % (kThreads / 32)];
#pragma unroll
  for (int apart = 1; apart < kThreads / 32; apart *= 2) x = fold(x, __shfl_xor_sync(~0u, x, apart));
  return x;
}

// exp_of_logit is exact for wide logits, and for 16-bit ones errs by far less than their rounding does.
template <class T, class Real> FG_INLINE Real exp_of_logit(Real x) {
  if constexpr (sizeof(T) == 2) {
    x *= 1.4426950408889634f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    return exp(x);
  }
}

// RowSums is what a thread knows of the logits that it has seen.
template <class T, class Real> struct RowSums {
  Real shift = kSame<Real, f64> ? Real(-0x1.fffffffffffffp1023) : Real(-0x1.fffffep127f);  // their maximum, but finite
  Real exponentials = 0;  // the sum of exp(logit - shift); a NaN shows here
  Real logits = 0;

  FG_INLINE void shift_to(Real to) {
    exponentials *= exp_of_logit<T>(shift - to);
    shift = to;
  }

  template <int N, int kWidth> FG_INLINE void add(const Pack<T, kWidth> (&packs)[N]) {
    Real largest = shift, sum = 0, plain = 0;
#pragma unroll
    for (int i = 0; i < N * kWidth; ++i) largest = fmax(largest, packs[i / kWidth].template get<Real>(i % kWidth));
    shift_to(largest);
#pragma unroll
    for (int i = 0; i < N * kWidth; ++i) {
      const Real x = packs[i / kWidth].template get<Real>(i % kWidth);
      sum += exp_of_logit<T>(x - shift);
      plain += x;
    }
    exponentials += sum;
    logits += plain;
  }
};

template <class X, class T> struct RowOfLogits {
  using Real = typename X::Real;
  static constexpr int kWidth = X::kWidth, kThreads = X::kThreads, kInFlight = X::kInFlight;
  static constexpr u32 kPacks = X::kCols / kWidth, kRound = kThreads * kInFlight, kInRounds = kPacks / kRound * kRound;
  static constexpr int kLastPacks = (kPacks - kInRounds + kThreads - 1) / kThreads;

  struct Shared {
    alignas(16) T kept[slots(X::kKept * kWidth)];
    Real cells[3][kThreads / 32];
  };

  template <int N> static FG_INLINE Pack<T, N> load(const T* at) {
    return load_pack<N, N>(at, [](int) { return 0; });
  }
  template <class To, int N> static FG_INLINE void store(To* at, const Pack<To, N>& pack) {
    store_pack<N, N>(at, pack, [](int) { return 0; });
  }

  // keep copies this thread's packs to shared memory. No other thread reads them, so that takes no barrier.
  static FG_INLINE void keep(const T* row) {
    static_assert(X::kKept == 0 || sizeof(T) * kWidth == 16);
    T* kept = shared_storage<Shared>().kept;
#pragma unroll 4
    for (u32 col = threadIdx.x * kWidth; col < X::kKept * kWidth; col += kThreads * kWidth) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(kept + col)), "l"(row + col) : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  static FG_INLINE Pack<T, kWidth> fetch(const T* row, u32 col) {
    const bool is_kept = X::kKept == kPacks || X::kKept > 0 && col < X::kKept * kWidth;
    return is_kept ? load<kWidth>(shared_storage<Shared>().kept + col) : load<kWidth>(row + col);
  }

  // pass calls use(packs, col) on all that this thread has of the row: several packs, kThreads apart, or an odd
  // element. A thread meets the same columns in every pass.
  template <class Use> static FG_INLINE void pass(const T* row, Use use) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kInRounds; first += kRound) {
      Pack<T, kWidth> packs[kInFlight];
#pragma unroll
      for (int h = 0; h < kInFlight; ++h) packs[h] = fetch(row, (first + h * kThreads) * kWidth);
      use(packs, first * kWidth);
    }
    Pack<T, kWidth> last[slots(kLastPacks)][1];
    Pack<T, 1> odd[1];
    const auto column = [](int h) { return (kInRounds + h * kThreads + threadIdx.x) * kWidth; };
    const u32 odd_column = kPacks * kWidth + threadIdx.x;
#pragma unroll
    for (int h = 0; h < kLastPacks; ++h) {
      if (column(h) < kPacks * kWidth) last[h][0] = fetch(row, column(h));
    }
    if (odd_column < X::kCols) odd[0] = load<1>(row + odd_column);
#pragma unroll
    for (int h = 0; h < kLastPacks; ++h) {
      if (column(h) < kPacks * kWidth) use(last[h], column(h));
    }
    if (odd_column < X::kCols) use(odd, odd_column);
  }

  // sum is the first pass, whose result every thread gets.
  static FG_INLINE RowSums<T, Real> sum(const T* row) {
    Shared& shared = shared_storage<Shared>();
    RowSums<T, Real> sums;
    if constexpr (X::kKept > 0) keep(row);
    pass(row, [&](const auto& packs, u32) { sums.add(packs); });
    const auto add = [](Real a, Real b) { return a + b; };
    sums.shift_to(across_block<kThreads>(sums.shift, shared.cells[0], [](Real a, Real b) { return fmax(a, b); }));
    // The sum is at least 1 unless the row is -Inf throughout.
    sums.exponentials = op::max(across_block<kThreads>(sums.exponentials, shared.cells[1], add), Real(0.5));
    if constexpr (X::kSmoothing != 0) sums.logits = across_block<kThreads>(sums.logits, shared.cells[2], add);
    return sums;
  }

  // write is the second pass.
  template <class G> static FG_INLINE void write(const T* row, G* gradient, const RowSums<T, Real>& sums, u32 label, Real dy) {
    const Real scale = dy / sums.exponentials, off_label = dy * Real(X::kSmoothing / X::kCols), on_label = dy * Real(1 - X::kSmoothing);
    pass(row, [&]<int N, int W>(const Pack<T, W> (&packs)[N], u32 col) {
#pragma unroll
      for (int h = 0; h < N; ++h, col += kThreads * W) {
        Real dx[W];
#pragma unroll
        for (int i = 0; i < W; ++i) dx[i] = exp_of_logit<T>(packs[h].template get<Real>(i) - sums.shift) * scale - off_label;
        if (label - col < W) {
#pragma unroll
          for (int i = 0; i < W; ++i) dx[i] -= label - col == i ? on_label : 0;
        }
        Pack<G, W> out;
        out.set(dx);
        store(gradient + col, out);
      }
    });
  }

  template <class G> static FG_INLINE void clear(G* gradient) {
    for (u32 col = threadIdx.x * kWidth; col < kPacks * kWidth; col += kThreads * kWidth) store(gradient + col, Pack<G, kWidth>{});
    if (const u32 col = kPacks * kWidth + threadIdx.x; col < X::kCols) gradient[col] = G{};
  }
};

// What is not wanted is passed as a pointer to void.
template <class X, class T, class Loss, class Gradient>
FG_INLINE void cross_entropy(const T* logits, const i64* labels, Loss* losses, const typename X::Real* upstream, Gradient* gradient) {
  using Real = typename X::Real;
  using Row = RowOfLogits<X, T>;
  constexpr bool kLosses = !kSame<Loss, void>, kGradient = !kSame<Gradient, void>;
  const u64 row = blockIdx.x;
  const i64 label = labels[row * X::kLabelStride];
  logits += row * X::kLogitStride;
  Real loss = 0;
  if (label >= 0) {
    const u32 column = least<i64>(label, X::kCols);
    const Real picked = column < X::kCols ? cast<Real>(logits[column]) : 0;  // before the barriers, after which it is overwritten
    Real dy;
    if constexpr (kGradient) dy = upstream[row * X::kUpstreamStride];
    const auto sums = Row::sum(logits);
    if constexpr (kGradient) Row::write(logits, gradient + row * X::kGradientStride, sums, column, dy);
    loss = log(sums.exponentials);
    if constexpr (X::kSmoothing != 1) loss -= Real(1 - X::kSmoothing) * (picked - sums.shift);
    if constexpr (X::kSmoothing != 0) loss -= Real(X::kSmoothing) * (sums.logits / X::kCols - sums.shift);
  } else if constexpr (kGradient) {
    Row::clear(gradient + row * X::kGradientStride);
  }
  if constexpr (kLosses) {
    if (threadIdx.x == 0) losses[row * X::kLossStride] = cast<Loss>(loss);
  }
}
