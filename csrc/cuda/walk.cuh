#pragma once

#include <algorithm>

#include "core/scan_plan.h"
#include "core/tally.h"
#include "cuda/launch.cuh"

// Walks many tensors of any layout in one launch, for a reduction that ignores their order.
namespace pystate::cuda::reduction {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kLoadsInFlight = 4;
// Enough loads a thread to dwarf the block's reduction.
constexpr int64_t kLoadsPerBlock = 16 * kThreads;
// Several waves of blocks, so that a partly filled last wave costs little.
constexpr int64_t kMostBlocksPerMultiprocessor = 32;

enum class Walk : uint8_t {
  Contiguous,       // single elements up to a 16-byte boundary, vectors, single elements
  StridedVectors,   // rows that consist of whole aligned vectors
  StridedElements,  // anything else
};

struct Task {
  const std::byte* data;
  int64_t count;  // of vectors for StridedVectors, else of elements; so are its dims
  uint32_t first_block;
  DType dtype;
  Walk walk;
  uint8_t first_dim;
  uint8_t ndim;
};

template <class Record>
struct Batch {
  static constexpr int kMostTasks = 126;
  static constexpr int kMostDims = 64;  // any one plan fits

  Record* records;
  int task_count;
  Task tasks[kMostTasks];
  Dim dims[kMostDims];
};

// This thread's place among all the threads that share a task.
struct Stride {
  int64_t first, step;
};

template <class Bits, class Accumulator>
__device__ __forceinline__ void walk_contiguous(const Task& task, Stride stride,
                                                Accumulator& seen) {
  constexpr int kLanes = kVectorBytes / sizeof(Bits);
  const Bits* elements = reinterpret_cast<const Bits*>(task.data);
  const int64_t to_boundary = -reinterpret_cast<uintptr_t>(elements) % kVectorBytes / sizeof(Bits);
  const int64_t head = lower(to_boundary, task.count);
  const int64_t vector_count = (task.count - head) / kLanes;
  const int64_t tail = head + vector_count * kLanes;
  if (stride.first < head) seen.add(__ldg(elements + stride.first));
  if (tail + stride.first < task.count) seen.add(__ldg(elements + tail + stride.first));

  const uint4* vectors = reinterpret_cast<const uint4*>(elements + head);
  int64_t i = stride.first;
#pragma unroll 1
  for (; i + (kLoadsInFlight - 1) * stride.step < vector_count; i += kLoadsInFlight * stride.step) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) loaded[k] = __ldg(vectors + i + k * stride.step);
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) seen.add(loaded[k]);
  }
#pragma unroll 1
  for (; i < vector_count; i += stride.step) seen.add(__ldg(vectors + i));
}

template <class Item, class Accumulator>
__device__ __forceinline__ void walk_strided(const Task& task, const Dim* dims, Stride stride,
                                             Accumulator& seen) {
#pragma unroll 1
  for (int64_t i = stride.first; i < task.count; i += stride.step) {
    uint64_t rest = i;
    int64_t offset = 0;
#pragma unroll 1
    for (int d = 0; d < task.ndim - 1; ++d) {
      const uint64_t quotient = rest / dims[d].size;
      offset += (rest - quotient * dims[d].size) * dims[d].stride;
      rest = quotient;
    }
    offset += rest * dims[task.ndim - 1].stride;
    seen.add(__ldg(reinterpret_cast<const Item*>(task.data) + offset));
  }
}

// Gives `seen` this thread's share of a task, as single elements and as vectors. A block works on
// one tensor, so its threads agree on the dtype and one launch can mix dtypes.
template <class Bits, class Record, class Accumulator>
__device__ __forceinline__ void walk(const Batch<Record>& batch, int index, Accumulator& seen) {
  const Task& task = batch.tasks[index];
  const uint32_t blocks = blocks_of_task(batch.tasks, batch.task_count, index);
  const Stride stride{int64_t{blockIdx.x - task.first_block} * kThreads + threadIdx.x,
                      int64_t{blocks} * kThreads};
  const Dim* dims = batch.dims + task.first_dim;
  if (task.walk == Walk::Contiguous) {
    walk_contiguous<Bits>(task, stride, seen);
  } else if (task.walk == Walk::StridedVectors) {
    walk_strided<uint4>(task, dims, stride, seen);
  } else {
    walk_strided<Bits>(task, dims, stride, seen);
  }
}

// Merges the records of a block's warps. Only the first thread gets the whole.
template <class Record>
__device__ __forceinline__ Record merge_block(Record record) {
  __shared__ Record of_warp[kWarps];
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = record;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) merge(record, of_warp[warp]);
  }
  return record;
}

// CUDA's 64-bit intrinsics are declared for this type, which is not uint64_t on Linux.
using Word = unsigned long long;

__device__ __forceinline__ uint64_t across(uint64_t value, int distance) {
  return __shfl_xor_sync(kWholeWarp, Word{value}, distance);
}

inline Walk choose_walk(const ScanPlan& plan) {
  if (plan.contiguous()) return Walk::Contiguous;
  const int lanes = kVectorBytes / plan.itemsize;
  const bool whole_vectors = plan.row.stride == 1 && plan.row.size % lanes == 0 &&
                             reinterpret_cast<uintptr_t>(plan.data) % kVectorBytes == 0 &&
                             std::all_of(plan.outer.begin(), plan.outer.end(),
                                         [&](const Dim& dim) { return dim.stride % lanes == 0; });
  return whole_vectors ? Walk::StridedVectors : Walk::StridedElements;
}

inline int dims_needed(const ScanPlan& plan) {
  return plan.contiguous() ? 0 : 1 + int(plan.outer.size());
}

inline Task pack(const ScanPlan& plan, uint32_t first_block, Dim* dims, int first_dim) {
  const Walk walk = choose_walk(plan);
  const int unit = walk == Walk::StridedVectors ? kVectorBytes / plan.itemsize : 1;
  if (walk != Walk::Contiguous) {
    dims += first_dim;
    *dims++ = {plan.row.size / unit, plan.row.stride};
    for (const Dim& dim : plan.outer) *dims++ = {dim.size, dim.stride / unit};
  }
  return {plan.data,          plan.count / unit,         first_block, plan.dtype, walk,
          uint8_t(first_dim), uint8_t(dims_needed(plan))};
}

inline uint32_t blocks_for(const Task& task, int itemsize, int64_t most) {
  const int64_t loads =
      task.walk == Walk::Contiguous ? task.count * itemsize / kVectorBytes : task.count;
  return uint32_t(std::clamp<int64_t>((loads + kLoadsPerBlock - 1) / kLoadsPerBlock, 1, most));
}

// Queues as few launches as it takes to merge the elements of plans[i] into records[i].
template <class Record>
void reduce(void (*kernel)(Batch<Record>), const ScanPlan* plans, Record* records, size_t count,
            Stream stream) {
  const int64_t most_blocks = multiprocessor_count() * kMostBlocksPerMultiprocessor;
  for (size_t next = 0; next < count;) {
    Batch<Record> batch{};
    batch.records = records + next;
    uint32_t blocks = 0;
    int dims = 0;
    for (; next < count && batch.task_count < Batch<Record>::kMostTasks; ++next) {
      const ScanPlan& plan = plans[next];
      if (dims + dims_needed(plan) > Batch<Record>::kMostDims) break;
      const Task& task = batch.tasks[batch.task_count++] = pack(plan, blocks, batch.dims, dims);
      blocks += blocks_for(task, plan.itemsize, most_blocks);
      dims += task.ndim;
    }
    launch(kernel, blocks, kThreads, batch, stream);
  }
}

}  // namespace pystate::cuda::reduction
