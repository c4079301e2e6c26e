#include "cuda/difference.h"
#include "cuda/groups.cuh"

namespace pystate::cuda {
namespace {

constexpr int kThreads = 128;

struct Work {
  DifferenceJob job;
  Difference* partials;
};

template <class R, class C>
__device__ __forceinline__ Difference of_this_thread(const DifferenceJob& job) {
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const bool aligned = is_aligned(job.reference) && is_aligned(job.candidate);
  const int64_t groups = aligned ? job.count / kGroupSize : 0;
  Difference seen;
#pragma unroll 1
  for (int64_t group = first; group < groups; group += step) {
    const Group<R> reference = load_group<R>(job.reference, group);
    const Group<C> candidate = load_group<C>(job.candidate, group);
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      add_any_pair(seen, R::value(reference.elements[k]), C::value(candidate.elements[k]), job);
    }
  }
#pragma unroll 1
  for (int64_t i = groups * kGroupSize + first; i < job.count; i += step) {
    add_any_pair(seen, R::value(load_element<R>(job.reference, i)),
                 C::value(load_element<C>(job.candidate, i)), job);
  }
  return seen;
}

__global__ void __launch_bounds__(kThreads, 2)
    difference_kernel(const __grid_constant__ Work work) {
  const Difference own = visit_stored(work.job.reference_dtype, [&](auto r) {
    return visit_stored(work.job.candidate_dtype,
                        [&](auto c) { return of_this_thread<decltype(r), decltype(c)>(work.job); });
  });
  const Difference whole = merge_in_block<kThreads>(own);
  if (threadIdx.x == 0) work.partials[blockIdx.x] = whole;
}

}  // namespace

void difference(const DifferenceJob& job, Difference* partials, unsigned count, Stream stream) {
  Work work{job, partials};
  launch(difference_kernel, count, kThreads, work, stream);
}

}  // namespace pystate::cuda
