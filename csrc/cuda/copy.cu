#include <algorithm>
#include <cstring>

#include "core/tally.h"
#include "cuda/copy.h"
#include "cuda/launch.cuh"

namespace pystate::cuda {
namespace {

constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;
constexpr int kLoadsInFlight = 4;
// A thread moves up to this many units for each row that it has to locate.
constexpr int kUnitsPerThread = 4 * kLoadsInFlight;
constexpr int64_t kMostBlocksPerMultiprocessor = 32;
constexpr int kVectorBytes = sizeof(uint4);
// A *shifted* row is not 16-byte aligned, but is still copied in vectors (see copy_shifted). It
// must be at least this many bytes long, so that its bytewise ends are a small part of the work.
constexpr int64_t kShortestShiftedRow = 16 * kVectorBytes;
// This value of Task::unit_bytes marks shifted rows, whose CopyDim is measured in bytes.
constexpr uint8_t kShifted = 0;

// A task is one copy plan, packed for the kernel. Each row is split into *segments*. A *team* is
// 2^team_bits consecutive threads, which copy one segment at a time together. Short rows get small
// teams, so that few threads are idle.
struct Task {
  const std::byte* from;
  std::byte* to;
  int64_t segments;
  uint32_t first_block;
  // A *unit* is what a thread moves in one load and store. The row's CopyDim is measured in units.
  uint8_t unit_bytes;
  uint8_t team_bits;
  uint8_t first_dim;
  uint8_t ndim;
};

struct Batch {
  static constexpr int kMostTasks = 46;
  static constexpr int kMostDims = 64;  // enough for any single plan

  uint4 padding;
  int task_count;
  Task tasks[kMostTasks];
  CopyDim dims[kMostDims];
};

// Returns the number of units in a row. For a shifted row it returns the most destination vectors
// that the row can touch, since the row may begin and end inside a vector.
PYSTATE_INLINE int64_t units_in_row(const CopyDim& row, int unit_bytes) {
  return unit_bytes == kShifted ? (row.size + 2 * (kVectorBytes - 1)) / kVectorBytes : row.size;
}

PYSTATE_INLINE int64_t segments_per_row(int64_t units, int team_bits) {
  return ((units - 1) >> team_bits) / kUnitsPerThread + 1;
}

// Calls `copy(place, start)` for each segment of this thread's team. `place` locates the row, and
// `start` is the segment's offset in that row, in units.
template <class Copy>
__device__ __forceinline__ void for_each_segment(const Task& task, const CopyDim* dims,
                                                 uint32_t blocks, Copy copy) {
  const uint64_t per_row = segments_per_row(units_in_row(dims[0], task.unit_bytes), task.team_bits);
  const int64_t thread = int64_t{blockIdx.x - task.first_block} * kThreads + threadIdx.x;
  const int64_t teams = int64_t{blocks} * kThreads >> task.team_bits;
#pragma unroll 1
  for (int64_t segment = thread >> task.team_bits; segment < task.segments; segment += teams) {
    const uint64_t index = uint64_t(segment) / per_row;
    const int64_t start = int64_t(segment - index * per_row) * kUnitsPerThread << task.team_bits;
    copy(locate_row(dims, task.ndim, index), start);
  }
}

template <class Unit>
__device__ __forceinline__ void copy_segments(const Task& task, const CopyDim* dims,
                                              uint32_t blocks, Unit padding) {
  const CopyDim& row = dims[0];
  const int team = 1 << task.team_bits;
  for_each_segment(task, dims, blocks, [&](const RowPlace& place, int64_t start) {
    // Below, columns are relative to the start of the segment, so they fit in 32 bits.
    const auto within = [&](int64_t column) {
      const int64_t most = team * kUnitsPerThread;
      return int(column < start ? 0 : column - start < most ? column - start : most);
    };
    const int stop = within(row.size);
    const int begin = within(row.begin), end = place.covered ? within(row.end) : 0;
    const int64_t from = place.from + (start - row.begin) * row.from_stride;
    const int64_t to = place.to + start * row.to_stride;
#pragma unroll 1
    for (int first = threadIdx.x & (team - 1); first < stop; first += kLoadsInFlight * team) {
      Unit loaded[kLoadsInFlight];
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        const int column = first + k * team;
        loaded[k] = padding;
        if (begin <= column && column < end) {
          const std::byte* source = task.from + (from + column * row.from_stride);
          loaded[k] = __ldg(reinterpret_cast<const Unit*>(source));
        }
      }
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        const int column = first + k * team;
        if (column < stop) {
          *reinterpret_cast<Unit*>(task.to + (to + column * row.to_stride)) = loaded[k];
        }
      }
    }
  });
}

// Returns the 16 bytes that start `shift` bytes into two consecutive vectors.
__device__ __forceinline__ uint4 straddling(uint4 first, uint4 second, int shift) {
  uint32_t words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  // Only constant indices are used, because a run-time index would force `words` out of registers.
#pragma unroll
  for (int k = 0; k < 6; ++k) words[k] = shift & 8 ? words[k + 2] : words[k];
#pragma unroll
  for (int k = 0; k < 5; ++k) words[k] = shift & 4 ? words[k + 1] : words[k];
  const auto word = [&](int k) {
    return uint32_t((uint64_t{words[k + 1]} << 32 | words[k]) >> (shift & 3) * 8);
  };
  return {word(0), word(1), word(2), word(3)};
}

// Copies rows whose source and destination are aligned differently, as happens with an odd width.
// Each aligned destination vector is assembled from two aligned source vectors. Vectors at the ends
// of the row, or of its source data, are copied byte by byte, so nothing outside the source is
// read.
__device__ __forceinline__ void copy_shifted(const Task& task, const CopyDim* dims, uint32_t blocks,
                                             const uint4& padding) {
  const CopyDim& row = dims[0];
  const int team = 1 << task.team_bits, most = team * kUnitsPerThread * kVectorBytes;
  for_each_segment(task, dims, blocks, [&](const RowPlace& place, int64_t start) {
    // Below, byte offsets are relative to the segment's first vector, so they fit in 32 bits.
    const int64_t origin =
        start * kVectorBytes - int64_t((uintptr_t(task.to) + place.to) % kVectorBytes);
    const auto within = [&](int64_t byte) {
      return int(
          higher<int64_t>(lower<int64_t>(byte - origin, most + kVectorBytes), -kVectorBytes));
    };
    const int row_begin = within(0), row_end = within(row.size);
    const int begin = within(row.begin), end = place.covered ? within(row.end) : begin;
    const int64_t from = place.from + origin - row.begin, to = place.to + origin;
    const int shift = (uintptr_t(task.from) + from) % kVectorBytes;
    const auto is_inner = [&](int at) {
      return begin <= at - shift && at - shift + 2 * kVectorBytes <= end;
    };
    const int stop = lower(row_end, most), step = team * kVectorBytes;
#pragma unroll 1
    for (int first = (threadIdx.x & (team - 1)) * kVectorBytes; first < stop;
         first += kLoadsInFlight * step) {
      uint4 loaded[kLoadsInFlight][2];
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        loaded[k][0] = loaded[k][1] = {};
        if (const int at = first + k * step; is_inner(at)) {
          const uint4* source = reinterpret_cast<const uint4*>(task.from + (from + at - shift));
          loaded[k][0] = __ldg(source);
          loaded[k][1] = __ldg(source + 1);
        }
      }
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        const int at = first + k * step, after = at + kVectorBytes;
        const bool is_padding = after <= begin || end <= at;
        if (is_inner(at) || (is_padding && row_begin <= at && after <= row_end)) {
          *reinterpret_cast<uint4*>(task.to + (to + at)) =
              is_padding ? padding : straddling(loaded[k][0], loaded[k][1], shift);
        } else {
#pragma unroll 1
          for (int byte = higher(at, row_begin); byte < lower(after, row_end); ++byte) {
            task.to[to + byte] = begin <= byte && byte < end
                                     ? task.from[from + byte]
                                     : reinterpret_cast<const std::byte*>(&padding)[byte - at];
          }
        }
      }
    }
  });
}

// Three blocks on each multiprocessor issue enough loads to fill the memory pipeline. Asking for
// four would make the compiler spill registers.
__global__ void __launch_bounds__(kThreads, 3) copy_kernel(const __grid_constant__ Batch batch) {
  const int index = task_of_this_block(batch.tasks, batch.task_count);
  const Task& task = batch.tasks[index];
  const uint32_t blocks = blocks_of_task(batch.tasks, batch.task_count, index);
  const CopyDim* dims = batch.dims + task.first_dim;
  const uint4 padding = batch.padding;
  switch (task.unit_bytes) {
    case kShifted:
      return copy_shifted(task, dims, blocks, batch.padding);
    case 1:
      return copy_segments(task, dims, blocks, uint8_t(padding.x));
    case 2:
      return copy_segments(task, dims, blocks, uint16_t(padding.x));
    case 4:
      return copy_segments(task, dims, blocks, uint32_t{padding.x});
    case 8:
      return copy_segments(task, dims, blocks, padding.x | uint64_t{padding.y} << 32);
    default:
      return copy_segments(task, dims, blocks, padding);
  }
}

// Returns the largest unit, up to 16 bytes, to which every row's source, destination and padding
// are all aligned.
int widest_unit(const CopyPlan& plan, const CopyDim* dims, int itemsize) {
  const CopyDim& row = dims[0];
  if (row.from_stride != itemsize || row.to_stride != itemsize) return itemsize;
  uint64_t bits = reinterpret_cast<uintptr_t>(plan.from) | reinterpret_cast<uintptr_t>(plan.to) |
                  (row.size | row.begin | row.end) * itemsize | sizeof(uint4);
  for (int d = 1; d < plan.ndim; ++d) bits |= dims[d].from_stride | dims[d].to_stride;
  return int(bits & -bits);
}

Task pack(const CopyJob& job, const CopyPlan& plan, uint32_t first_block, CopyDim* dims,
          int first_dim) {
  std::copy_n(job.dims_of(plan), plan.ndim, dims + first_dim);
  CopyDim& row = dims[first_dim];
  int unit = widest_unit(plan, &row, job.itemsize);
  const bool is_dense = row.from_stride == job.itemsize && row.to_stride == job.itemsize;
  const bool shifts =
      is_dense && unit < kVectorBytes && row.size * job.itemsize >= kShortestShiftedRow;
  if (shifts) unit = 1;
  if (unit != job.itemsize) {
    const auto units = [&](int64_t elements) { return elements * job.itemsize / unit; };
    row = {units(row.size), units(row.begin), units(row.end), unit, unit};
  }
  Task task{
      plan.from,          plan.to,           0, first_block, shifts ? kShifted : uint8_t(unit), 0,
      uint8_t(first_dim), uint8_t(plan.ndim)};
  const int64_t units = units_in_row(row, task.unit_bytes);
  while (task.team_bits < kThreadBits && kLoadsInFlight << task.team_bits < units) ++task.team_bits;
  task.segments = plan.rows * segments_per_row(units, task.team_bits);
  return task;
}

}  // namespace

void copy(const CopyJob& job, Stream stream) {
  const int64_t most_blocks = multiprocessor_count() * kMostBlocksPerMultiprocessor;
  for (auto plan = job.plans.begin(); plan != job.plans.end();) {
    Batch batch{};
    std::memcpy(&batch.padding, job.padding, sizeof batch.padding);
    uint32_t blocks = 0;
    int dims = 0;
    for (; plan != job.plans.end() && batch.task_count < Batch::kMostTasks; ++plan) {
      if (dims + plan->ndim > Batch::kMostDims) break;
      const Task& task = batch.tasks[batch.task_count++] =
          pack(job, *plan, blocks, batch.dims, dims);
      blocks += std::min(((task.segments << task.team_bits) - 1) / kThreads + 1, most_blocks);
      dims += task.ndim;
    }
    launch(copy_kernel, blocks, kThreads, batch, stream);
  }
}

}  // namespace pystate::cuda
