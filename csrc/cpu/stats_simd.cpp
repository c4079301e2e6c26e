// Compiled once per instruction set; see scan_simd.cpp.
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

template <class S>
Moments run(const StatsJob job, int64_t begin, int64_t end) {
  const int64_t whole = end - (end - begin) % kLanes;
  // Two loops over a block that stays in cache: together they would run out of registers.
  MomentsOf<Doubles> m;
  const std::byte* const next = job.previous ? job.previous : job.data;
  for (int64_t i = begin; i < whole; i += kLanes) {
    __builtin_prefetch(next + i * sizeof(typename S::Element), 0, 2);  // for the second loop
    add_finite(m, load_lanes<S>(job.data, i), job);
  }
  for (int64_t i = begin; job.previous && i < whole; i += kLanes) {
    add_change(m, load_lanes<S>(job.data, i), load_lanes<S>(job.previous, i), job);
  }
  const Moments none{kInfinity, -kInfinity, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};
  Moments total = none;
  for (int l = 0; l < kLanes; ++l) {
    merge(total, {m.min[l], m.max[l], m.sum[l], m.abs_sum[l], m.zeros[l], m.in_range[l], 0, 0, 0,
                  m.abs_change[l], m.previous_abs_sum[l], m.close[l]});
  }
  const bool all_finite = total.abs_sum < kInfinity;
  if (!all_finite) total = none;
  add_one_by_one<S>(total, job, all_finite ? whole : begin, end);
  return total;
}

}  // namespace

Moments stats_run(const StatsJob& job, int64_t begin, int64_t end) {
  return visit_stored(job.dtype, [&](auto s) { return run<decltype(s)>(job, begin, end); });
}

}  // namespace pystate::cpu::PYSTATE_ISA
