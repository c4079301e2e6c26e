#include "cpu/copy.h"

#include <algorithm>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/parallel.h"

namespace pystate::cpu {
namespace {

template <int Itemsize>
void fill(std::byte* to, int64_t stride, int64_t count, const std::byte* padding) {
  // A local copy can stay in a register, whereas `to` might alias `padding`.
  std::byte pattern[kWidestItem];
  std::memcpy(pattern, padding, kWidestItem);
  int64_t i = 0;
  if (stride == Itemsize) {
    constexpr int kLanes = kWidestItem / Itemsize;
#pragma GCC unroll 4
    for (; i + kLanes <= count; i += kLanes) std::memcpy(to + i * Itemsize, pattern, kWidestItem);
  }
  for (; i < count; ++i) std::memcpy(to + i * stride, pattern, Itemsize);
}

template <int Itemsize>
void transfer(std::byte* to, const std::byte* from, CopyDim row, int64_t count) {
  if (row.from_stride == Itemsize && row.to_stride == Itemsize) {
    std::memcpy(to, from, count * Itemsize);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * row.to_stride, from + i * row.from_stride, Itemsize);
  }
}

// Writes with non-temporal stores, which unlike ordinary stores do not first read the cache line
// from memory. `from_step` is 16 to copy, or 0 to repeat one vector. Returns false, and writes
// nothing, if the destination is short or unaligned.
#ifdef __SSE2__
bool stream(std::byte* to, const std::byte* from, int64_t from_step, int64_t bytes) {
  if (bytes < 4096 || bytes % 16 || reinterpret_cast<uintptr_t>(to) % 16) return false;
#pragma GCC unroll 4
  for (int64_t at = 0; at < bytes; at += 16, from += from_step) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  _mm_sfence();
  return true;
}
#else
bool stream(std::byte*, const std::byte*, int64_t, int64_t) { return false; }
#endif

// Writes the elements [first, last) of the block that `plan` describes.
template <int Itemsize>
void copy_range(const CopyJob& job, const CopyPlan& plan, int64_t first, int64_t last) {
  const CopyDim* dims = job.dims_of(plan);
  const CopyDim row = dims[0];
  const bool may_stream = job.bypass_cache && row.to_stride == Itemsize;
  for (int64_t index = first / row.size; index * row.size < last; ++index) {
    const int64_t start = std::max<int64_t>(first - index * row.size, 0);
    const int64_t stop = std::min(last - index * row.size, row.size);
    const RowPlace place = locate_row(dims, plan.ndim, index);
    const int64_t begin = place.covered ? std::clamp(row.begin, start, stop) : stop;
    const int64_t end = std::clamp(row.end, begin, stop);
    const auto at = [&](int64_t column) { return plan.to + (place.to + column * row.to_stride); };
    const auto pad = [&](int64_t column, int64_t count) {
      if (may_stream && stream(at(column), job.padding, 0, count * Itemsize)) return;
      fill<Itemsize>(at(column), row.to_stride, count, job.padding);
    };
    if (start < begin) pad(start, begin - start);
    if (begin < end) {
      const std::byte* from = plan.from + (place.from + (begin - row.begin) * row.from_stride);
      const bool streamed = may_stream && row.from_stride == Itemsize &&
                            stream(at(begin), from, 16, (end - begin) * Itemsize);
      if (!streamed) transfer<Itemsize>(at(begin), from, row, end - begin);
    }
    if (end < stop) pad(end, stop - end);
  }
}

auto copy_range_for(int itemsize) {
  // clang-format off
  switch (itemsize) {
    case 1:  return copy_range<1>;
    case 2:  return copy_range<2>;
    case 4:  return copy_range<4>;
    case 8:  return copy_range<8>;
    default: return copy_range<16>;
  }
  // clang-format on
}

}  // namespace

void copy(const CopyJob& job, int threads) {
  const auto copy_range = copy_range_for(job.itemsize);
  // Number the elements of all plans consecutively, and give each thread an equal share.
  parallel_shares(job.elements(), threads, [&](int64_t from, int64_t to) {
    int64_t start = 0;
    for (const CopyPlan& plan : job.plans) {
      const int64_t stop = start + job.elements(plan);
      if (from < stop && start < to) {
        copy_range(job, plan, std::max(from, start) - start, std::min(to, stop) - start);
      }
      start = stop;
    }
  });
}

void touch_pages(std::byte* data, int64_t bytes, int threads) {
  // Each huge page goes to a single thread. If two threads faulted on the same huge page, the
  // system would clear a page for each of them.
  constexpr int64_t kPage = 4 << 10, kHugePage = 2 << 20;
  const int64_t lead = reinterpret_cast<uintptr_t>(data) % kHugePage;
  const int64_t count = (lead + bytes + kHugePage - 1) / kHugePage;
  parallel_shares(count, threads, [&](int64_t first, int64_t last) {
    for (int64_t at = first * kHugePage - lead; at < last * kHugePage - lead; at += kPage) {
      if (-kPage < at && at < bytes) data[std::max<int64_t>(at, 0)] = std::byte{0};
    }
  });
}

void prefer_huge_pages([[maybe_unused]] std::byte* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 4 << 20) return;
  const int64_t to_page = -reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(data + to_page, bytes - to_page, MADV_HUGEPAGE);  // A failure only costs time.
#endif
}

}  // namespace pystate::cpu
