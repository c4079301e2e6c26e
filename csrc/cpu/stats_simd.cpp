// This file is compiled once for each instruction set; see scan_simd.cpp.
#include "cpu/blocks.h"
#include "cpu/lanes.h"
#include "cpu/stats.h"

namespace pystate::cpu::PYSTATE_ISA {
namespace {

template <class S>
void add_one_by_one(Moments& into, const StatsJob& job, int64_t begin, int64_t end) {
  using Element = typename S::Element;
  for (int64_t at = begin * sizeof(Element); at < end * int64_t{sizeof(Element)};
       at += sizeof(Element)) {
    const double x = S::value(load<Element>(job.data + at));
    add_any(into, x, job);
    if (job.previous) add_change<double>(into, x, S::value(load<Element>(job.previous + at)), job);
  }
}

constexpr Moments kNone{kInfinity, -kInfinity, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};

// The next block is prefetched as this many streams, whose cache lines alternate. Four were fastest
// on an EPYC that has only AVX2, and one on an EPYC with AVX-512.
constexpr uint64_t kStreams = PYSTATE_VECTOR_BYTES == 64 ? 1 : 4;

// Prefetches kCount elements of the block after the one at `begin`. `done` is the number of
// elements that earlier calls have prefetched.
template <class S, uint64_t kCount>
PYSTATE_INLINE void prefetch_next_block(const std::byte* data, int64_t begin, uint64_t done) {
  constexpr uint64_t kSize = sizeof(typename S::Element), kLine = 64;
  constexpr uint64_t kBlock = kBlockElements * kSize;
  for (uint64_t byte = 0; byte < kCount * kSize; byte += kLine) {
    const uint64_t line = (done * kSize + byte) / kLine;
    const uint64_t offset = line % kStreams * (kBlock / kStreams) + line / kStreams * kLine;
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(data) + begin * kSize + kBlock + offset));
  }
}

PYSTATE_INLINE Doubles without_sign(Doubles x) {
  using Bits = Lanes<int64_t>::Vector;
  return reinterpret<Doubles>(Bits(reinterpret<Bits>(x) & INT64_MAX));
}

// Returns a 1 that the compiler cannot optimise away. AMD cores convert, compare and add in the
// same two execution units, which would be the bottleneck. A multiply-add by 1 gives the same sum
// but runs in two other units.
PYSTATE_INLINE double hidden_one() {
  double one = 1;
#if defined(__FMA__) || defined(__AVX512F__)
  asm("" : "+x"(one));
#endif
  return one;
}

// Returns the moments of [begin, end), which must be a whole number of vector pairs. The result is
// valid only if every element is finite. Otherwise abs_sum is not finite, which tells the caller.
template <class S, bool kHasRange>
Moments of_finite(const StatsJob& job, int64_t begin, int64_t end) {
  using Real = decltype(S::value({}));
  constexpr int kCount = PYSTATE_VECTOR_BYTES / sizeof(Real), kParts = kCount / kLanes;
  using Reals = typename Lanes<Real, kCount>::Vector;
  const Real low = at_least<Real>(job.low), high = at_most<Real>(job.high);
  Reals min = Reals{} + Real(kInfinity), max = -min;
  decltype(min == max) zeros{}, in_range{};  // A true vector comparison gives -1.
  const double one = hidden_one();
  Doubles sums[2 * kParts] = {}, abs_sums[2 * kParts] = {};
  for (int64_t i = begin; i < end; i += 2 * kCount) {
    prefetch_next_block<S, 2 * kCount>(job.data, begin, i - begin);
#pragma GCC unroll 2
    for (int vector = 0; vector < 2; ++vector) {
      const Reals x = load_lanes<S, Real>(job.data, i + vector * kCount);
      min = lower(min, x);
      max = higher(max, x);
      zeros -= x == 0;
      if constexpr (kHasRange) in_range -= (x >= low) & (x <= high);
      typename Lanes<Real>::Vector parts[kParts];
      memcpy(parts, &x, sizeof x);
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        const Doubles wide = sizeof(typename S::Element) == 2
                                 ? widen<Doubles>(parts[part])
                                 : load_lanes<S>(job.data, i + vector * kCount + part * kLanes);
        sums[vector * kParts + part] += one * wide;
        abs_sums[vector * kParts + part] += one * without_sign(wide);
      }
    }
  }
  Moments total = kNone;
  for (int lane = 0; lane < kCount; ++lane) {
    total.min = lower<double>(total.min, min[lane]);
    total.max = higher<double>(total.max, max[lane]);
    total.zeros += zeros[lane];
    total.in_range += in_range[lane];
  }
#pragma GCC unroll 4
  for (int part = 0; part < 2 * kParts; ++part) {
    for (int lane = 0; lane < kLanes; ++lane) {
      total.sum += sums[part][lane];
      total.abs_sum += abs_sums[part][lane];
    }
  }
  return total;
}

// Adds the changes from `job.previous` in a second pass, while the block is still in cache. One
// loop for both the moments and the changes would run out of registers.
template <class S>
void add_changes(Moments& into, const StatsJob& job, int64_t begin, int64_t end) {
  MomentsOf<Doubles> lanes;
  for (int64_t i = begin; i < end; i += kLanes) {
    prefetch_next_block<S, kLanes>(job.previous, begin, i - begin);
    add_change(lanes, load_lanes<S>(job.data, i), load_lanes<S>(job.previous, i), job);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    into.abs_change += lanes.abs_change[lane];
    into.previous_abs_sum += lanes.previous_abs_sum[lane];
    into.close += lanes.close[lane];
  }
}

template <class S>
Moments run(const StatsJob job, int64_t begin, int64_t end) {
  const int64_t whole = end - (end - begin) % (4 * kLanes);
  const bool has_range = job.low <= job.high;
  Moments total = (has_range ? of_finite<S, true> : of_finite<S, false>)(job, begin, whole);
  const bool all_finite = total.abs_sum < kInfinity;
  if (!all_finite) total = kNone;
  if (all_finite && job.previous) add_changes<S>(total, job, begin, whole);
  add_one_by_one<S>(total, job, all_finite ? whole : begin, end);
  return total;
}

}  // namespace

Moments stats_run(const StatsJob& job, int64_t begin, int64_t end) {
  return visit_stored(job.dtype, [&](auto s) { return run<decltype(s)>(job, begin, end); });
}

}  // namespace pystate::cpu::PYSTATE_ISA
