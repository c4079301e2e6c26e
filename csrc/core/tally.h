#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace pystate {

// A tally is the running result of a scan: the extreme magnitudes, as keys (see dtype.h), and the
// counts of non-finite elements. All zeros is the empty tally, and each field merges by max or by
// sum, so threads and blocks may merge into zeroed memory in any order.
struct Tally {
  uint64_t max_finite;
  // The smallest non-zero key is stored negated, so that it merges by max and 0 means "none yet".
  uint64_t negated_min_nonzero;
  uint64_t has_zero;
  uint64_t nonfinite;
  uint64_t posinf;
  uint64_t neginf;
};

template <class V>
PYSTATE_INLINE V lower(V a, V b) {
  return b < a ? b : a;
}

template <class V>
PYSTATE_INLINE V higher(V a, V b) {
  return a < b ? b : a;
}

// Records `key` as a candidate for the smallest non-zero key. A key of 0 changes nothing.
PYSTATE_INLINE void add_nonzero(Tally& tally, uint64_t key) {
  tally.negated_min_nonzero = higher(tally.negated_min_nonzero, uint64_t{0} - key);
}

PYSTATE_INLINE void merge(Tally& into, const Tally& from) {
  into.max_finite = higher(into.max_finite, from.max_finite);
  into.negated_min_nonzero = higher(into.negated_min_nonzero, from.negated_min_nonzero);
  into.has_zero = higher(into.has_zero, from.has_zero);
  into.nonfinite += from.nonfinite;
  into.posinf += from.posinf;
  into.neginf += from.neginf;
}

// A census counts the non-finite elements and finds the largest finite key. The vector loops take
// one only as a second pass, over data that holds an inf or a NaN. `V` is a scalar or a SIMD
// vector.
template <class F, class V, class Count = V>
struct Census {
  V max_finite{};
  Count nonfinite{};
  Count posinf{};
  Count neginf{};

  PYSTATE_INLINE void add(V bits) {
    const V key = F::key(bits);
    if constexpr (F::kFloat) {
      max_finite = key > F::kMaxFinite ? max_finite : higher(max_finite, key);
      nonfinite = key > F::kMaxFinite ? Count(nonfinite + 1) : nonfinite;
    } else {
      max_finite = higher(max_finite, key);
    }
    if constexpr (F::kHasInf) {
      posinf = bits == F::kPosInf ? Count(posinf + 1) : posinf;
      neginf = bits == F::kNegInf ? Count(neginf + 1) : neginf;
    }
  }
};

template <class F>
PYSTATE_INLINE void add_element(Tally& tally, typename F::Bits bits) {
  Census<F, uint64_t> census;
  census.add(bits);
  const uint64_t key = F::key(uint64_t{bits});
  merge(tally, Tally{census.max_finite, uint64_t{0} - key, key == 0, census.nonfinite,
                     census.posinf, census.neginf});
}

}  // namespace pystate
