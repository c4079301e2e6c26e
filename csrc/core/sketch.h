#pragma once

#include <cstddef>
#include <cstdint>

#include "core/checksum.h"
#include "core/moments.h"

// Dumps store sketches, so the signs and the checksum must never change.
namespace pystate {

constexpr int kBuckets = 32;

// Element i is added to bucket i % kBuckets with a pseudo-random sign. That is linear, so the
// distance between two tensors' buckets estimates the distance between the tensors.
struct Sketch {
  double buckets[kBuckets] = {};
  double squares = 0, largest = 0;     // Like the buckets, these leave out the extreme elements.
  double extremes = 0, nonfinite = 0;  // The first count includes the second.
  uint64_t checksum = 0;
};
constexpr int kSketchCount = sizeof(Sketch) / sizeof(double);

// Adjacent elements of fp16, bf16, fp32 or fp64.
struct SketchJob {
  const std::byte* data;
  DType dtype;
  int64_t count;
};

// One bit for each element of a row of kBuckets. A set bit negates it.
PYSTATE_INLINE uint32_t signs_of_row(int64_t row) { return scramble(uint32_t(row) + 1); }

// With the place in it, the checksum also sees elements that have changed places.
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

// Adds all but the bucket and the checksum. Returns what belongs into the bucket, without its sign.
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
