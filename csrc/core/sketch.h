#pragma once

#include <cstddef>
#include <cstdint>

#include "core/checksum.h"
#include "core/moments.h"

// Dump files store sketches, so the formulas for the signs and the checksum must never change.
namespace pystate {

constexpr int kBuckets = 32;

// A sketch is a fixed-size summary of a tensor. Element i is added to bucket i % kBuckets with a
// pseudo-random sign. This map is linear, so the distance between two tensors' buckets estimates
// the distance between the tensors.
struct Sketch {
  double buckets[kBuckets] = {};
  // The buckets, `squares` and `largest` leave out the extreme elements (see extreme_of).
  double squares = 0, largest = 0;
  double extremes = 0, nonfinite = 0;  // `extremes` includes the non-finite elements.
  uint64_t checksum = 0;
};
constexpr int kSketchCount = sizeof(Sketch) / sizeof(double);

// `data` holds `count` contiguous elements of fp16, bf16, fp32 or fp64.
struct SketchJob {
  const std::byte* data;
  DType dtype;
  int64_t count;
};

// Returns one sign bit for each element in a row of kBuckets elements. A set bit negates its
// element.
PYSTATE_INLINE uint32_t signs_of_row(int64_t row) { return scramble(uint32_t(row) + 1); }

// Hashes an element together with its index, so that the checksum also detects reordered elements.
template <class Element>
PYSTATE_INLINE uint64_t hash_at(Element element, uint32_t place) {
  const uint32_t salt = place * 0x9e3779b9u;
  if constexpr (sizeof(Element) == 8) {
    return hash_of(reinterpret<uint64_t>(element) ^ (uint64_t{salt} << 32 | salt));
  } else if constexpr (sizeof(Element) == 4) {
    return hash_of(reinterpret<uint32_t>(element) ^ salt);
  } else {
    return hash_of(uint32_t{element} ^ salt);
  }
}

// Adds `x` to every field except the buckets and the checksum. Returns the value to add to its
// bucket, before the pseudo-random sign is applied: `x`, or 0 if `x` is extreme.
template <class Totals>
PYSTATE_INLINE double add_to_totals(Totals& into, double x, double extreme) {
  if (magnitude(x) < extreme) {
    into.squares += x * x;
    into.largest = higher(into.largest, magnitude(x));
    return x;
  }
  into.extremes += 1;
  count_if(into.nonfinite, !(magnitude(x) < kInfinity));
  return 0;
}

PYSTATE_INLINE void merge(Sketch& into, const Sketch& from) {
  for (int bucket = 0; bucket < kBuckets; ++bucket) into.buckets[bucket] += from.buckets[bucket];
  into.squares += from.squares;
  into.largest = higher(into.largest, from.largest);
  into.extremes += from.extremes;
  into.nonfinite += from.nonfinite;
  into.checksum += from.checksum;
}

}  // namespace pystate
