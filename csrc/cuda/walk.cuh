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
// Three blocks of these loads fill the memory pipeline. Aiming for four, the compiler would spill.
constexpr int kBlocksInFlight = 3;
// Enough loads a thread to dwarf the block's reduction.
constexpr int64_t kLoadsPerBlock = 16 * kThreads;
// Several waves of blocks, so that a partly filled last wave costs little.
constexpr int64_t kMostBlocksPerMultiprocessor = 32;

// A tensor that is not contiguous is walked row by row. Rows are cut into segments, and a team of
// neighbouring threads takes one segment at a time. Short rows get small teams, so that few idle.
constexpr int kLoadsPerSegment = 4 * kLoadsInFlight;  // for each thread of the team
constexpr int kMostTeamBits = 8;

struct Task {
  const std::byte* data;
  int64_t count;  // of elements if it is contiguous, else of segments
  uint32_t first_block;
  DType dtype;
  uint8_t team_bits;
  uint8_t first_dim;
  uint8_t ndim;  // 0 if it is contiguous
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

// Single elements up to a 16-byte boundary, then vectors, then single elements.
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

// It divides once for each segment, and not at all for short rows of a matrix.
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

// Gives `seen` this thread's share of a task, as single elements and as vectors. A block works on
// one tensor, so its threads agree on the dtype and one launch can mix dtypes.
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
