#include "cuda/groups.cuh"
#include "cuda/sketch.h"

namespace pystate::cuda {
namespace {

// A thread's groups start a multiple of kBuckets elements apart, so they all go into the same eight
// buckets.
constexpr int kThreads = 128, kGroupsInARow = kBuckets / kGroupSize;

struct Work {
  SketchJob job;
  Sketch* partials;
};

struct Totals {
  double squares = 0, largest = 0, extremes = 0, nonfinite = 0;
  uint64_t checksum = 0;
};

__device__ __forceinline__ void merge(Totals& into, const Totals& from) {
  into.squares += from.squares;
  into.largest = higher(into.largest, from.largest);
  into.extremes += from.extremes;
  into.nonfinite += from.nonfinite;
  into.checksum += from.checksum;
}

struct Share {
  double buckets[kGroupSize] = {};
  Totals totals;
};

template <class S>
__device__ __forceinline__ Share of_this_thread(const SketchJob& job) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const int64_t wide_groups = is_aligned(job.data) ? job.count / kGroupSize : 0;
  const double extreme = extreme_of(job.dtype);
  Share own;
  const auto add = [&](typename S::Element element, int64_t group, int k) {
    const int64_t i = group * kGroupSize + k;
    const double x = add_to_totals(own.totals, S::value(element), extreme);
    const uint32_t signs =
        signs_of_row(group / kGroupsInARow) >> group % kGroupsInARow * kGroupSize;
    own.buckets[k] += signs >> k & 1 ? -x : x;
    own.totals.checksum += hash_at(element, uint32_t(i));
  };
  int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
#pragma unroll 1
  for (; group < wide_groups; group += step) {
    const Group<S> loaded = load_group<S>(job.data, group);
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) add(loaded.elements[k], group, k);
  }
#pragma unroll 1
  for (; group * kGroupSize < job.count; group += step) {
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      const int64_t i = group * kGroupSize + k;
      if (i < job.count) add(load_element<S>(job.data, i), group, k);
    }
  }
  return own;
}

__global__ void __launch_bounds__(kThreads, 2) sketch_kernel(const __grid_constant__ Work work) {
  const Share own =
      visit_stored(work.job.dtype, [&](auto s) { return of_this_thread<decltype(s)>(work.job); });
  __shared__ double rows[kThreads * kGroupSize];
#pragma unroll
  for (int k = 0; k < kGroupSize; ++k) rows[threadIdx.x * kGroupSize + k] = own.buckets[k];
  // The barriers in merge_in_block also make the writes to `rows` visible to the whole block.
  const Totals totals = merge_in_block<kThreads>(own.totals);
  Sketch& result = work.partials[blockIdx.x];
  if (threadIdx.x < kBuckets) {
    double sum = 0;
    for (int at = threadIdx.x; at < kThreads * kGroupSize; at += kBuckets) sum += rows[at];
    result.buckets[threadIdx.x] = sum;
  }
  if (threadIdx.x == 0) {
    result.squares = totals.squares;
    result.largest = totals.largest;
    result.extremes = totals.extremes;
    result.nonfinite = totals.nonfinite;
    result.checksum = totals.checksum;
  }
}

}  // namespace

void sketch(const SketchJob& job, Sketch* partials, unsigned count, Stream stream) {
  Work work{job, partials};
  launch(sketch_kernel, count, kThreads, work, stream);
}

}  // namespace pystate::cuda
