// This file is compiled once for each instruction set; see scan_simd.cpp.
#include "cpu/difference.h"
#include "cpu/lanes.h"

namespace pystate::cpu::PYSTATE_ISA {
namespace {

// Reading several streams at once keeps the prefetcher busy and hides the latency of additions.
constexpr int kStreams = 2;

// Returns the difference over [begin, end), which must hold a whole number of vectors for each
// stream. It treats mask values, infs and NaNs as ordinary numbers, so the caller checks for them.
template <class Real, class R, class C>
Difference in_vectors(const DifferenceJob job, int64_t begin, int64_t end) {
  constexpr int kCount = PYSTATE_VECTOR_BYTES / sizeof(Real);
  const int64_t gap = (end - begin) / kStreams;
  DifferenceOf<typename Lanes<Real, kCount>::Vector> streams[kStreams];
  for (int64_t i = begin; i < begin + gap; i += kCount) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) {
      add_ordinary_pair(streams[s], load_lanes<R, Real>(job.reference, i + s * gap),
                        load_lanes<C, Real>(job.candidate, i + s * gap));
    }
  }
  Difference total{0, 0, 0, 0, 0};
  for (const auto& d : streams) {
    for (int l = 0; l < kCount; ++l) {
      merge(total, {d.squares[l], d.reference_squares[l], d.largest[l], d.reference_largest[l], 0});
    }
  }
  return total;
}

// Returns whether float32 can sum a block's squares without overflow or underflow, given the
// block's largest magnitude.
bool fits_float32(double largest) { return largest == 0 || (largest > 1e-12 && largest < 1e12); }

template <class R, class C>
Difference run(const DifferenceJob job, int64_t begin, int64_t end) {
  const int64_t whole = end - (end - begin) % (kStreams * 2 * kLanes);
  const Difference none{0, 0, 0, 0, 0};
  Difference total = none;
  bool is_summed = false;
  if constexpr (sizeof(typename R::Element) < 8 && sizeof(typename C::Element) < 8) {
    total = in_vectors<float, R, C>(job, begin, whole);
    is_summed = fits_float32(total.largest) && fits_float32(total.reference_largest);
  }
  if (!is_summed) total = in_vectors<double, R, C>(job, begin, whole);
  // A block with a mask value, an inf or a NaN is redone element by element, while it is in cache.
  const bool is_ordinary =
      total.squares < kInfinity && total.reference_largest < extreme_of(job.reference_dtype);
  if (!is_ordinary) total = none;
  for (int64_t i = is_ordinary ? whole : begin; i < end; ++i) {
    add_any_pair(total, value_at<R>(job.reference, i), value_at<C>(job.candidate, i), job);
  }
  return total;
}

}  // namespace

Difference difference_run(const DifferenceJob& job, int64_t begin, int64_t end) {
  return visit_stored(job.reference_dtype, [&](auto r) {
    return visit_stored(job.candidate_dtype,
                        [&](auto c) { return run<decltype(r), decltype(c)>(job, begin, end); });
  });
}

}  // namespace pystate::cpu::PYSTATE_ISA
