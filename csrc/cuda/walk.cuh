#pragma once

#include <algorithm>

#include "core/scan_plan.h"
#include "core/tally.h"
#include "cuda/launch.cuh"

// Walks many tensors of any layout in one launch, for reductions that ignore the order of the
// elements. A record is one tensor's running result: a Tally, a Norm or a Checksum.
namespace pystate::cuda::reduction {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kLoadsInFlight = 4;
// Three blocks on each multiprocessor issue enough loads to fill the memory pipeline. Asking for
// four would make the compiler spill registers.
constexpr int kBlocksInFlight = 3;
// Each thread gets enough loads to make the cost of the block's final reduction negligible.
constexpr int64_t kLoadsPerBlock = 16 * kThreads;
// This allows several waves of blocks, so that a partly filled last wave costs little.
constexpr int64_t kMostBlocksPerMultiprocessor = 32;

// A non-contiguous tensor is walked row by row. Each row is split into *segments*. A *team* is
// 2^team_bits consecutive threads, which read one segment at a time together. Short rows get small
// teams, so that few threads are idle.
constexpr int kLoadsPerSegment = 4 * kLoadsInFlight;  // for each thread of the team
constexpr int kMostTeamBits = 8;

// A task is one tensor's scan plan, packed for the kernel. Consecutive blocks work on it, starting
// at `first_block`.
struct Task {
  const std::byte* data;
  int64_t count;  // the number of elements if the tensor is contiguous, otherwise of segments
  uint32_t first_block;
  DType dtype;
  uint8_t team_bits;
  uint8_t first_dim;
  uint8_t ndim;  // 0 if the tensor is contiguous
};

PYSTATE_INLINE int elements_per_load(const Dim& row, int itemsize) {
  return row.stride == 1 ? kVectorBytes / itemsize : 1;
}

PYSTATE_INLINE int64_t segment_length(const Dim& row, int itemsize, int team_bits) {
  return int64_t{elements_per_load(row, itemsize)} * kLoadsPerSegment << team_bits;
}

template <class Record>
struct Batch {
  static constexpr int kMostTasks = 126;
  static constexpr int kMostDims = 64;  // enough for any single plan

  Record* records;
  int task_count;
  Task tasks[kMostTasks];
  Dim dims[kMostDims];
};

// `first` is this thread's index among the threads that share some work, and `step` is their
// number.
struct Stride {
  int64_t first, step;
};

template <class Item, class Accumulator>
__device__ __forceinline__ void walk_items(const Item* items, int64_t count, int64_t spacing,
                                           Stride stride, Accumulator& seen) {
  int64_t i = stride.first;
#pragma unroll 1
  for (; i + (kLoadsInFlight - 1) * stride.step < count; i += kLoadsInFlight * stride.step) {
    Item loaded[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      loaded[k] = __ldg(items + (i + k * stride.step) * spacing);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) seen.add(loaded[k]);
  }
#pragma unroll 1
  for (; i < count; i += stride.step) seen.add(__ldg(items + i * spacing));
}

// Reads the aligned middle of the range as 16-byte vectors, and both ends as single elements.
template <class Bits, class Accumulator>
__device__ __forceinline__ void walk_contiguous(const Bits* elements, int64_t count, Stride stride,
                                                Accumulator& seen) {
  constexpr int kLanes = kVectorBytes / sizeof(Bits);
  const int64_t to_boundary = -reinterpret_cast<uintptr_t>(elements) % kVectorBytes / sizeof(Bits);
  const int64_t head = lower(to_boundary, count);
  const int64_t vectors = (count - head) / kLanes, in_vectors = vectors * kLanes;
#pragma unroll 1
  for (int64_t i = stride.first; i < count - in_vectors; i += stride.step) {
    seen.add(__ldg(elements + (i < head ? i : i + in_vectors)));
  }
  walk_items(reinterpret_cast<const uint4*>(elements + head), vectors, 1, stride, seen);
}

// Reads this thread's share of a non-contiguous tensor. Locating the data takes divisions for each
// segment, not for each element, and none for a matrix whose rows each fit in one segment.
template <class Bits, class Accumulator>
__device__ __forceinline__ void walk_rows(const Task& task, const Dim* dims, Stride threads,
                                          Accumulator& seen) {
  const Dim& row = dims[0];
  const int team = 1 << task.team_bits;
  const Stride in_team{threads.first & (team - 1), team};
  const int64_t length = segment_length(row, sizeof(Bits), task.team_bits);
  const uint64_t per_row = (row.size - 1) / length + 1;
#pragma unroll 1
  for (int64_t segment = threads.first >> task.team_bits; segment < task.count;
       segment += threads.step >> task.team_bits) {
    uint64_t rest = per_row == 1 ? segment : segment / per_row;
    const int64_t start = (segment - rest * per_row) * length;
    const Bits* first = reinterpret_cast<const Bits*>(task.data) + start * row.stride;
#pragma unroll 1
    for (int d = 1; d < task.ndim; ++d) {
      const uint64_t above = d + 1 < task.ndim ? rest / dims[d].size : 0;
      first += (rest - above * dims[d].size) * dims[d].stride;
      rest = above;
    }
    const int64_t count = lower(length, row.size - start);
    if (row.stride == 1) {
      walk_contiguous(first, count, in_team, seen);
    } else {
      walk_items(first, count, row.stride, in_team, seen);
    }
  }
}

// Passes this thread's share of a task to `seen.add`, as single elements and as vectors. A block
// works on only one tensor, so its threads agree on the dtype, and one launch can mix dtypes.
template <class Bits, class Record, class Accumulator>
__device__ __forceinline__ void walk(const Batch<Record>& batch, int index, Accumulator& seen) {
  const Task& task = batch.tasks[index];
  const uint32_t blocks = blocks_of_task(batch.tasks, batch.task_count, index);
  const Stride stride{int64_t{blockIdx.x - task.first_block} * kThreads + threadIdx.x,
                      int64_t{blocks} * kThreads};
  if (task.ndim == 0) {
    walk_contiguous(reinterpret_cast<const Bits*>(task.data), task.count, stride, seen);
  } else {
    walk_rows<Bits>(task, batch.dims + task.first_dim, stride, seen);
  }
}

// Merges the records of a block's warps. Only thread 0 receives the total.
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

inline int dims_needed(const ScanPlan& plan) {
  return plan.contiguous() ? 0 : 1 + int(plan.outer.size());
}

inline Task pack(const ScanPlan& plan, uint32_t first_block, Dim* dims, int first_dim) {
  Task task{plan.data,
            plan.count,
            first_block,
            plan.dtype,
            0,
            uint8_t(first_dim),
            uint8_t(dims_needed(plan))};
  if (plan.contiguous()) return task;
  const Dim& row = dims[first_dim] = plan.row;
  std::copy(plan.outer.begin(), plan.outer.end(), dims + first_dim + 1);
  const int64_t loads = row.size / elements_per_load(row, plan.itemsize);
  while (task.team_bits < kMostTeamBits && kLoadsInFlight << task.team_bits < loads) {
    ++task.team_bits;
  }
  const int64_t per_row = (row.size - 1) / segment_length(row, plan.itemsize, task.team_bits) + 1;
  task.count = plan.count / row.size * per_row;
  return task;
}

inline uint32_t blocks_for(const Task& task, int itemsize, int64_t most) {
  const int64_t loads = task.ndim == 0 ? task.count * itemsize / kVectorBytes
                                       : task.count * kLoadsInFlight << task.team_bits;
  return uint32_t(std::clamp<int64_t>((loads + kLoadsPerBlock - 1) / kLoadsPerBlock, 1, most));
}

// Merges the elements of plans[i] into records[i], in as few launches as possible.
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
