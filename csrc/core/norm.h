#pragma once

#include "core/stored.h"

namespace pystate {

// A tensor's largest magnitude and sum of squares, stored as one row of a float64 tensor. All zeros
// is the result for no elements, so threads and blocks may merge into zeroed memory in any order. A
// double can hold the square of any narrower float.
struct Norm {
  double largest;  // This is NaN if any element is NaN.
  double sum_squares;
};

// The sum of squares is NaN exactly when an element is NaN. This function copies that NaN into
// `largest`, so the loops that search for the largest magnitude may ignore NaN.
PYSTATE_INLINE void merge(Norm& into, const Norm& from) {
  into.sum_squares += from.sum_squares;
  const bool has_nan = into.sum_squares != into.sum_squares;
  into.largest = has_nan ? into.sum_squares : higher(into.largest, from.largest);
}

}  // namespace pystate
