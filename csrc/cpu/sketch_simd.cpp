// This file is compiled once for each instruction set; see scan_simd.cpp.
#include "cpu/lanes.h"
#include "cpu/sketch.h"

namespace pystate::cpu::PYSTATE_ISA {
namespace {

constexpr int kVectors = kBuckets / kLanes;
using Words = Lanes<uint64_t>::Vector;

// Returns the sketch of the elements [begin, end). `begin` must be a multiple of kBuckets.
template <class S>
Sketch run(const SketchJob job, int64_t begin, int64_t end) {
  using Element = typename S::Element;
  const int64_t whole = end - (end - begin) % kBuckets;
  Words to_the_sign;  // Shifting left by these amounts moves bit i of lane i into the sign bit.
  for (int lane = 0; lane < kLanes; ++lane) to_the_sign[lane] = 63 - lane;
  Doubles buckets[kVectors] = {}, squares[2] = {}, largest[2] = {};
  for (int64_t i = begin; i < whole; i += kBuckets) {
    const Words signs = (Words{} + signs_of_row(i / kBuckets));
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Doubles x = load_lanes<S>(job.data, i + v * kLanes);
      const Words flips = signs >> v * kLanes << to_the_sign & uint64_t{1} << 63;
      buckets[v] += reinterpret<Doubles>(Words(reinterpret<Words>(x) ^ flips));
      squares[v % 2] += x * x;
      largest[v % 2] = higher(largest[v % 2], magnitude(x));
    }
  }
  const Sketch none{{}, 0, 0, 0, 0, 0};
  Sketch total = none;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int v = 0; v < kVectors; ++v) total.buckets[v * kLanes + lane] = buckets[v][lane];
    total.squares += squares[0][lane] + squares[1][lane];
    total.largest = higher(total.largest, higher(largest[0][lane], largest[1][lane]));
  }
  // A block with a mask value, an inf or a NaN is redone element by element, while it is in cache.
  const double extreme = extreme_of(job.dtype);
  const bool is_ordinary = total.squares < kInfinity && total.largest < extreme;
  if (!is_ordinary) total = none;
  for (int64_t i = is_ordinary ? whole : begin; i < end; ++i) {
    const double x = add_to_totals(total, value_at<S>(job.data, i), extreme);
    total.buckets[i % kBuckets] += signs_of_row(i / kBuckets) >> i % kBuckets & 1 ? -x : x;
  }
  uint64_t checksum = 0;
  uint32_t place = uint32_t(begin);
  for (int64_t i = begin; i < end; ++i) {
    checksum += hash_at(load<Element>(job.data + i * sizeof(Element)), place++);
  }
  total.checksum = checksum;
  return total;
}

}  // namespace

Sketch sketch_run(const SketchJob& job, int64_t begin, int64_t end) {
  return visit_stored(job.dtype, [&](auto s) { return run<decltype(s)>(job, begin, end); });
}

}  // namespace pystate::cpu::PYSTATE_ISA
