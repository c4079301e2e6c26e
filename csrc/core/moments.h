#pragma once

#include <cstddef>
#include <cstdint>

#include "core/stored.h"

namespace pystate {

constexpr double kInfinity = __builtin_huge_val();

// All doubles, counts too, so that it is one row of a float64 tensor. `V` may be a SIMD vector.
template <class V>
struct MomentsOf {
  V min = V{} + kInfinity, max = V{} - kInfinity;  // these four of the finite elements
  V sum{}, abs_sum{};
  V zeros{}, in_range{}, nans{}, posinfs{}, neginfs{};
  V abs_change{}, previous_abs_sum{}, close{};
};
using Moments = MomentsOf<double>;
constexpr int kMomentCount = sizeof(Moments) / sizeof(double);

// Adjacent elements of fp16, bf16, fp32 or fp64. `previous` is null, or as many of the same type.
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

// If x is not finite after all, neither is abs_sum.
template <class V>
PYSTATE_INLINE void add_finite(MomentsOf<V>& into, V x, const StatsJob& job) {
  into.min = lower(into.min, x);
  into.max = higher(into.max, x);
  into.sum += x;
  into.abs_sum += magnitude(x);
  count_if(into.zeros, x == 0);
  count_if(into.in_range, (x >= job.low) & (x <= job.high));
}

PYSTATE_INLINE void add_any(Moments& into, double x, const StatsJob& job) {
  if (magnitude(x) < kInfinity) return add_finite(into, x, job);
  count_if(into.nans, x != x);
  count_if(into.posinfs, x == kInfinity);
  count_if(into.neginfs, x == -kInfinity);
}

template <class V>
PYSTATE_INLINE void add_change(MomentsOf<V>& into, V x, V previous, const StatsJob& job) {
  const V change = magnitude(x - previous), before = magnitude(previous);
  into.abs_change += change;
  into.previous_abs_sum += before;
  // Anything is within an infinite tolerance of an inf, but is not close to it.
  count_if(into.close, (change <= job.atol + job.rtol * before) & (change < kInfinity));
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
