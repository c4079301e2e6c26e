#include "cuda/launch.cuh"
#include "cuda/stats.h"

namespace pystate::cuda {
namespace {

constexpr int kThreads = 128;

struct Work {
  StatsJob job;
  Moments* partials;
};

template <class S>
__device__ __forceinline__ Moments of_this_thread(const StatsJob& job) {
  using Element = typename S::Element;
  constexpr int kLanes = sizeof(uint4) / sizeof(Element);
  struct Vector {
    Element lanes[kLanes];
  };
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const uintptr_t addresses = uintptr_t(job.data) | uintptr_t(job.previous);
  const int64_t vectors = addresses % sizeof(uint4) ? 0 : job.count / kLanes;
  const auto vector_at = [](const std::byte* data, int64_t i) {
    return reinterpret<Vector>(__ldg(reinterpret_cast<const uint4*>(data) + i));
  };
  const auto value_at = [](const std::byte* data, int64_t i) {
    return double{S::value(__ldg(reinterpret_cast<const Element*>(data) + i))};
  };

  Moments seen;
#pragma unroll 1
  for (int64_t i = first; i < vectors; i += step) {
    const Vector x = vector_at(job.data, i), before = job.previous ? vector_at(job.previous, i) : x;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const double value = S::value(x.lanes[lane]);
      add_any(seen, value, job);
      if (job.previous) add_change<double>(seen, value, S::value(before.lanes[lane]), job);
    }
  }
#pragma unroll 1
  for (int64_t i = vectors * kLanes + first; i < job.count; i += step) {
    const double value = value_at(job.data, i);
    add_any(seen, value, job);
    if (job.previous) add_change(seen, value, value_at(job.previous, i), job);
  }
  return seen;
}

__global__ void __launch_bounds__(kThreads, 2) stats_kernel(const __grid_constant__ Work work) {
  Moments seen =
      visit_stored(work.job.dtype, [&](auto s) { return of_this_thread<decltype(s)>(work.job); });
  seen = merge_in_block<kThreads>(seen);
  if (threadIdx.x == 0) work.partials[blockIdx.x] = seen;
}

}  // namespace

void stats(const StatsJob& job, Moments* partials, unsigned count, Stream stream) {
  Work work{job, partials};
  launch(stats_kernel, count, kThreads, work, stream);
}

}  // namespace pystate::cuda
