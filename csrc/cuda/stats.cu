#include "cuda/groups.cuh"
#include "cuda/stats.h"

namespace pystate::cuda {
namespace {

constexpr int kThreads = 128;

struct Work {
  StatsJob job;
  Moments* partials;
};

// Accumulates one thread's share of the moments. Most GPUs are slow at float64, so only the sums
// and the changes use it. The extremes and the range are compared as `Real`, and the counts are
// integers.
template <class Real>
struct Seen {
  Real low, high;
  Real min = Real(kInfinity), max = -Real(kInfinity);
  double sum = 0, abs_sum = 0, abs_change = 0, previous_abs_sum = 0;
  uint32_t zeros = 0, in_range = 0, nans = 0, posinfs = 0, neginfs = 0, close = 0;

  __device__ __forceinline__ void add(Real x) {
    if (magnitude(x) < Real(kInfinity)) {
      min = lower(min, x);
      max = higher(max, x);
      sum += x;
      abs_sum += __builtin_fabs(x);
      count_if(zeros, x == 0);
      count_if(in_range, (x >= low) & (x <= high));
    } else {
      count_if(nans, x != x);
      count_if(posinfs, x > 0);
      count_if(neginfs, x < 0);
    }
  }

  __device__ __forceinline__ void add_change(double x, double previous, const StatsJob& job) {
    const double change = __builtin_fabs(x - previous), before = __builtin_fabs(previous);
    abs_change += change;
    previous_abs_sum += before;
    count_if(close, is_close(change, before, job));
  }

  __device__ __forceinline__ Moments moments() const {
    return {min,
            max,
            sum,
            abs_sum,
            double(zeros),
            double(in_range),
            double(nans),
            double(posinfs),
            double(neginfs),
            abs_change,
            previous_abs_sum,
            double(close)};
  }
};

template <class S, bool kHasPrevious>
__device__ __forceinline__ Moments of_this_thread(const StatsJob& job) {
  using Real = decltype(S::value({}));
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const int64_t groups =
      is_aligned(job.data) && is_aligned(job.previous) ? job.count / kGroupSize : 0;
  Seen<Real> seen{at_least<Real>(job.low), at_most<Real>(job.high)};
#pragma unroll 1
  for (int64_t group = first; group < groups; group += step) {
    const Group<S> x = load_group<S>(job.data, group);
    const Group<S> before = kHasPrevious ? load_group<S>(job.previous, group) : x;
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      seen.add(S::value(x.elements[k]));
      if (kHasPrevious) seen.add_change(S::value(x.elements[k]), S::value(before.elements[k]), job);
    }
  }
#pragma unroll 1
  for (int64_t i = groups * kGroupSize + first; i < job.count; i += step) {
    const Real x = S::value(load_element<S>(job.data, i));
    seen.add(x);
    if (kHasPrevious) seen.add_change(x, S::value(load_element<S>(job.previous, i)), job);
  }
  return seen.moments();
}

__global__ void __launch_bounds__(kThreads, 2) stats_kernel(const __grid_constant__ Work work) {
  Moments seen = visit_stored(work.job.dtype, [&](auto s) {
    using S = decltype(s);
    return work.job.previous ? of_this_thread<S, true>(work.job)
                             : of_this_thread<S, false>(work.job);
  });
  seen = merge_in_block<kThreads>(seen);
  if (threadIdx.x == 0) work.partials[blockIdx.x] = seen;
}

}  // namespace

void stats(const StatsJob& job, Moments* partials, unsigned count, Stream stream) {
  Work work{job, partials};
  launch(stats_kernel, count, kThreads, work, stream);
}

}  // namespace pystate::cuda
