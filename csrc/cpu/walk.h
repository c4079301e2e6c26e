#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>

#include "core/scan_plan.h"
#include "cpu/parallel.h"

// Walks tensors of any layout on several threads, for reductions that ignore the order of the
// elements. A record is one tensor's running result: a Tally, a Norm or a Checksum.
namespace pystate::cpu::walk {

// Adds `count` contiguous elements to a record. `data` may have any alignment.
template <class Record>
using Run = void(DType dtype, const std::byte* data, int64_t count, Record& record);

// A cost is the number of contiguous bytes that could be read in the same time.
constexpr int64_t kCostPerTensor = 2048;
constexpr int64_t kCostPerPickedElement = 32;
constexpr int64_t kCostOfWakingThreads = 96 * 1024;

// Strided rows, and rows shorter than kLongRowBytes, are gathered in a buffer so that they share
// the fixed cost of one vectorised run.
constexpr int64_t kLongRowBytes = 1024;
constexpr int64_t kBufferBytes = 8192;

inline int64_t cost_per_element(const ScanPlan& plan) {
  return plan.row.stride == 1 ? plan.itemsize : kCostPerPickedElement;
}

inline int64_t cost_of(const ScanPlan& plan) {
  return plan.count * cost_per_element(plan) + kCostPerTensor;
}

inline int64_t cost_of(const ScanPlan* plans, size_t count) {
  int64_t total = 0;
  for (size_t i = 0; i < count; ++i) total += cost_of(plans[i]);
  return total;
}

// Calls `visit(start, length)` for each whole or partial row among the elements [begin, end).
template <class Visit>
void for_each_row(const ScanPlan& plan, int64_t begin, int64_t end, Visit visit) {
  int64_t position[64];
  int64_t offset = 0;
  int64_t rest = begin / plan.row.size;
  for (size_t d = 0; d < plan.outer.size(); ++d) {
    position[d] = rest % plan.outer[d].size;
    rest /= plan.outer[d].size;
    offset += position[d] * plan.outer[d].stride;
  }
  for (int64_t column = begin % plan.row.size; begin < end; column = 0) {
    const int64_t length = std::min(plan.row.size - column, end - begin);
    visit(plan.data + (offset + column * plan.row.stride) * plan.itemsize, length);
    begin += length;
    for (size_t d = 0; d < plan.outer.size(); ++d) {
      offset += plan.outer[d].stride;
      if (++position[d] < plan.outer[d].size) break;
      offset -= position[d] * plan.outer[d].stride;
      position[d] = 0;
    }
  }
}

template <int Itemsize, class Record>
void reduce_through_buffer(Run<Record>* run, const ScanPlan& plan, int64_t begin, int64_t end,
                           Record& record) {
  constexpr int64_t kCapacity = kBufferBytes / Itemsize;
  const int64_t step = plan.row.stride * Itemsize;
  alignas(64) std::byte buffer[kBufferBytes];
  int64_t filled = 0;
  for_each_row(plan, begin, end, [&](const std::byte* row, int64_t length) {
    for (int64_t done = 0; done < length;) {
      const int64_t n = std::min(length - done, kCapacity - filled);
      const std::byte* from = row + done * step;
      std::byte* to = buffer + filled * Itemsize;
      if (step == Itemsize) {
        std::memcpy(to, from, n * Itemsize);
      } else {
        for (int64_t i = 0; i < n; ++i) std::memcpy(to + i * Itemsize, from + i * step, Itemsize);
      }
      done += n;
      filled += n;
      if (filled == kCapacity) {
        run(plan.dtype, buffer, filled, record);
        filled = 0;
      }
    }
  });
  run(plan.dtype, buffer, filled, record);
}

template <class Record>
void reduce_range(Run<Record>* run, const ScanPlan& plan, int64_t begin, int64_t end,
                  Record& record) {
  if (begin == end) return;
  if (plan.contiguous()) {
    run(plan.dtype, plan.data + begin * plan.itemsize, end - begin, record);
  } else if (plan.row.stride == 1 && plan.row.size * plan.itemsize >= kLongRowBytes) {
    for_each_row(plan, begin, end, [&](const std::byte* row, int64_t length) {
      run(plan.dtype, row, length, record);
    });
  } else {
    visit_format(plan.dtype, [&](auto format) {
      reduce_through_buffer<sizeof(typename decltype(format)::Bits)>(run, plan, begin, end, record);
    });
  }
}

// Merges the elements of plans[i] into records[i].
template <class Record>
void reduce(Run<Record>* run, const ScanPlan* plans, Record* records, size_t count, int threads) {
  if (threads <= 1) {
    for (size_t i = 0; i < count; ++i) reduce_range(run, plans[i], 0, plans[i].count, records[i]);
    return;
  }
  // Lay the tensors' costs end to end, and give each thread an equal share of the total. One thread
  // then handles many small tensors whole, while a large tensor is split among threads.
  std::mutex merging;
  parallel_shares(cost_of(plans, count), threads, [&](int64_t from, int64_t to) {
    int64_t start = 0;
    for (size_t i = 0; i < count && start < to; start += cost_of(plans[i++])) {
      const ScanPlan& plan = plans[i];
      if (start + cost_of(plan) <= from) continue;
      const auto element_at = [&](int64_t cost) {
        return std::clamp<int64_t>((cost - start) / cost_per_element(plan), 0, plan.count);
      };
      const int64_t begin = element_at(from), end = element_at(to);
      if (end - begin == plan.count) {
        reduce_range(run, plan, begin, end, records[i]);
      } else if (begin < end) {
        Record part{};
        reduce_range(run, plan, begin, end, part);
        const std::lock_guard lock(merging);
        merge(records[i], part);
      }
    }
  });
}

}  // namespace pystate::cpu::walk
