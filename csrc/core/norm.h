#pragma once

#include "core/stored.h"

namespace pystate {

// One row of a float64 tensor. All zeros is the norm of nothing, so threads and blocks may finish
// in any order, into zeroed memory. A double holds the square of any narrower float.
struct Norm {
  double largest;  // NaN if an element is
  double sum_squares;
};

// Only a NaN element makes a sum of squares NaN, so the search for the largest may ignore NaN.
PYSTATE_INLINE void merge(Norm& into, const Norm& from) {
  into.sum_squares += from.sum_squares;
  const bool has_nan = into.sum_squares != into.sum_squares;
  into.largest = has_nan ? into.sum_squares : higher(into.largest, from.largest);
}

}  // namespace pystate
