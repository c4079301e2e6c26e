#pragma once

#include <cstddef>
#include <cstdint>

#include "core/moments.h"

namespace pystate {

// The error of a candidate tensor against a reference. Every field of Difference is a double, so
// the struct can be one row of a float64 tensor. `V` is a scalar or a SIMD vector.
template <class V>
struct DifferenceOf {
  V squares{}, reference_squares{};
  V largest{}, reference_largest{};
  V mismatches{};  // Counts the pairs that disagree and include an inf or a NaN.
};
using Difference = DifferenceOf<double>;
constexpr int kDifferenceCount = sizeof(Difference) / sizeof(double);

// Two contiguous arrays of `count` elements. Each may be fp16, bf16, fp32 or fp64.
struct DifferenceJob {
  const std::byte *reference, *candidate;
  DType reference_dtype, candidate_dtype;
  int64_t count;
};

template <class V>
PYSTATE_INLINE void add_ordinary_pair(DifferenceOf<V>& into, V reference, V candidate) {
  const V gap = candidate - reference;
  into.squares += gap * gap;
  into.reference_squares += reference * reference;
  into.largest = higher(into.largest, magnitude(gap));
  into.reference_largest = higher(into.reference_largest, magnitude(reference));
}

// Adds a pair that may hold a mask value (see extreme_of), an inf or a NaN. Two mask values of the
// same sign count as equal, because each dtype has a different lowest value. Two NaNs also count as
// equal.
PYSTATE_INLINE void add_any_pair(Difference& into, double reference, double candidate,
                                 const DifferenceJob& job) {
  const bool both_extreme = magnitude(reference) >= extreme_of(job.reference_dtype) &&
                            magnitude(candidate) >= extreme_of(job.candidate_dtype);
  if (both_extreme && (reference < 0) == (candidate < 0)) return;
  if (reference != reference && candidate != candidate) return;
  if (magnitude(reference) < kInfinity && magnitude(candidate) < kInfinity) {
    add_ordinary_pair(into, reference, candidate);
  } else {
    into.mismatches += 1;
  }
}

PYSTATE_INLINE void merge(Difference& into, const Difference& from) {
  into.squares += from.squares;
  into.reference_squares += from.reference_squares;
  into.largest = higher(into.largest, from.largest);
  into.reference_largest = higher(into.reference_largest, from.reference_largest);
  into.mismatches += from.mismatches;
}

}  // namespace pystate
