#include "core/stored.h"
#include "cuda/checksum.h"
#include "cuda/walk.cuh"

namespace pystate::cuda {
namespace {

using namespace reduction;

template <class Bits>
struct Accumulator {
  static constexpr int kLanes = kVectorBytes / sizeof(Bits);
  struct Vector {
    Bits lanes[kLanes];
  };

  uint64_t sum = 0;

  __device__ __forceinline__ void add(Bits bits) { sum += hash_of(bits); }

  __device__ __forceinline__ void add(const uint4& loaded) {
    const Vector vector = reinterpret<Vector>(loaded);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) add(vector.lanes[i]);
  }
};

__global__ void __launch_bounds__(kThreads, reduction::kBlocksInFlight)
    checksum_kernel(const __grid_constant__ Batch<Checksum> batch) {
  const int index = task_of_this_block(batch.tasks, batch.task_count);
  uint64_t sum = 0;
  visit_format(batch.tasks[index].dtype, [&](auto format) {
    using Bits = typename decltype(format)::Bits;
    Accumulator<Bits> seen;
    walk<Bits>(batch, index, seen);
    sum = seen.sum;
  });
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) sum += across(sum, distance);
  const Checksum whole = merge_block(Checksum{sum});
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<Word*>(&batch.records[index].sum), whole.sum);
}

}  // namespace

void checksums(const ScanPlan* plans, Checksum* records, size_t count, Stream stream) {
  reduce(checksum_kernel, plans, records, count, stream);
}

}  // namespace pystate::cuda
