#include "cuda/norms.h"
#include "cuda/walk.cuh"

namespace pystate::cuda {
namespace {

using namespace reduction;

// Accumulates one thread's share of a norm. Most GPUs are slow at float64, so the squares of one
// vector are summed in float32 whenever that sum can neither overflow nor underflow.
template <class S>
struct Accumulator {
  using Element = typename S::Element;
  using Real = decltype(S::value(Element{}));
  static constexpr int kLanes = kVectorBytes / sizeof(Element);
  struct Vector {
    Element lanes[kLanes];
  };

  Real largest = 0;
  double sum_squares = 0;

  __device__ __forceinline__ void add(Element element) {
    const Real x = S::value(element);
    largest = higher(largest, magnitude(x));
    sum_squares += double(x) * double(x);
  }

  __device__ __forceinline__ void add(const uint4& loaded) {
    const Vector vector = reinterpret<Vector>(loaded);
    Real high = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Real x = S::value(vector.lanes[i]);
      high = higher(high, magnitude(x));
      sum += x * x;
    }
    if (high < Real(0x1p50) && (high > Real(0x1p-50) || high == 0)) {
      largest = higher(largest, high);
      sum_squares += sum;
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) add(vector.lanes[i]);
    }
  }
};

__device__ __forceinline__ Norm merge_warp(Norm norm) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const auto other = [&](double x) {
      return reinterpret<double>(across(reinterpret<uint64_t>(x), distance));
    };
    merge(norm, {other(norm.largest), other(norm.sum_squares)});
  }
  return norm;
}

__global__ void __launch_bounds__(kThreads, reduction::kBlocksInFlight)
    norms_kernel(const __grid_constant__ Batch<Norm> batch) {
  const int index = task_of_this_block(batch.tasks, batch.task_count);
  const Norm own = visit_stored(batch.tasks[index].dtype, [&](auto s) {
    using S = decltype(s);
    Accumulator<S> seen;
    walk<typename S::Element>(batch, index, seen);
    return Norm{seen.largest, seen.sum_squares};
  });
  const Norm norm = merge_block(merge_warp(own));
  if (threadIdx.x == 0) {
    // An integer max works here: read as unsigned integers, magnitudes keep their order, and any
    // NaN is above inf.
    Norm& record = batch.records[index];
    atomicMax(reinterpret_cast<Word*>(&record.largest), reinterpret<Word>(norm.largest));
    atomicAdd(&record.sum_squares, norm.sum_squares);
  }
}

}  // namespace

void norms(const ScanPlan* plans, Norm* records, size_t count, Stream stream) {
  reduce(norms_kernel, plans, records, count, stream);
}

}  // namespace pystate::cuda
