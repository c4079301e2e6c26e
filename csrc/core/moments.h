#pragma once

#include <cstddef>
#include <cstdint>

#include "core/stored.h"

namespace pystate {

constexpr double kInfinity = __builtin_huge_val();

// The result of the stats kernel. Every field of Moments is a double, even the counts, so the
// struct can be one row of a float64 tensor. `V` is a scalar or a SIMD vector.
template <class V>
struct MomentsOf {
  // min, max, sum and abs_sum cover only the finite elements.
  V min = V{} + kInfinity, max = V{} - kInfinity;
  V sum{}, abs_sum{};
  V zeros{}, in_range{}, nans{}, posinfs{}, neginfs{};
  V abs_change{}, previous_abs_sum{}, close{};
};
using Moments = MomentsOf<double>;
constexpr int kMomentCount = sizeof(Moments) / sizeof(double);

// `data` holds `count` contiguous elements of fp16, bf16, fp32 or fp64. `previous` is null, or
// holds the same number of elements of the same dtype.
struct StatsJob {
  const std::byte *data, *previous;
  int64_t count;
  DType dtype;
  double low, high, rtol, atol;
};

template <class V, class Condition>
PYSTATE_INLINE void count_if(V& count, Condition holds) {
  count += holds ? V{} + 1 : V{};
}

PYSTATE_INLINE void add_any(Moments& into, double x, const StatsJob& job) {
  if (magnitude(x) < kInfinity) {
    into.min = lower(into.min, x);
    into.max = higher(into.max, x);
    into.sum += x;
    into.abs_sum += magnitude(x);
    count_if(into.zeros, x == 0);
    count_if(into.in_range, (x >= job.low) & (x <= job.high));
  } else {
    count_if(into.nans, x != x);
    count_if(into.posinfs, x == kInfinity);
    count_if(into.neginfs, x == -kInfinity);
  }
}

// Returns the smallest Real that is not below `bound`. Testing `x >=` against that value gives the
// same answer as testing against `bound`, so only the sums need float64.
template <class Real>
PYSTATE_INLINE Real at_least(double bound) {
  const Real nearest = Real(bound);
  if constexpr (sizeof(Real) == sizeof(float)) {
    const uint32_t bits = reinterpret<uint32_t>(nearest);
    if (nearest < bound) return reinterpret<float>(nearest < 0 ? bits - 1 : bits + 1);
  }
  return nearest;
}

template <class Real>
PYSTATE_INLINE Real at_most(double bound) {
  return -at_least<Real>(-bound);
}

// Returns whether `change` is within the tolerance. An infinite `before` makes the tolerance
// infinite, so the second test is needed to reject an infinite change.
template <class V>
PYSTATE_INLINE auto is_close(V change, V before, const StatsJob& job) {
  return (change <= job.atol + job.rtol * before) & (change < kInfinity);
}

template <class V>
PYSTATE_INLINE void add_change(MomentsOf<V>& into, V x, V previous, const StatsJob& job) {
  const V change = magnitude(x - previous), before = magnitude(previous);
  into.abs_change += change;
  into.previous_abs_sum += before;
  count_if(into.close, is_close(change, before, job));
}

PYSTATE_INLINE void merge(Moments& into, const Moments& from) {
  into.min = lower(into.min, from.min);
  into.max = higher(into.max, from.max);
  into.sum += from.sum;
  into.abs_sum += from.abs_sum;
  into.zeros += from.zeros;
  into.in_range += from.in_range;
  into.nans += from.nans;
  into.posinfs += from.posinfs;
  into.neginfs += from.neginfs;
  into.abs_change += from.abs_change;
  into.previous_abs_sum += from.previous_abs_sum;
  into.close += from.close;
}

}  // namespace pystate
