// Sums of many terms. Added one by one, the error of n terms grows with n.
#pragma once
#include "common/types.cuh"

// rounding_error is what a + b loses, or 0 if that sum is not finite.
template <class Real> FG_INLINE Real rounding_error(Real a, Real b) {
  const Real sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  return error == error ? error : Real(0);
}

// CompensatedSum hands each addition's error on to the next, as Kahan's sum does.
template <class Real> struct CompensatedSum {
  Real sum = 0, lost = 0;

  FG_INLINE void add(Real x) {
    x += lost;
    lost = rounding_error(sum, x);
    sum += x;
  }
};
