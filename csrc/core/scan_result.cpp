#include "core/scan_result.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

namespace pystate {
namespace {

constexpr Magnitude real(double value) { return {false, 0, value}; }
constexpr Magnitude kInf = real(std::numeric_limits<double>::infinity());
constexpr Magnitude kNaN = real(std::numeric_limits<double>::quiet_NaN());

// Converts a key to the magnitude that it represents. It decodes the bits with integer operations,
// so that torch.set_flush_denormal cannot change the result.
template <class F>
Magnitude magnitude_of(uint64_t key) {
  if constexpr (!F::kFloat) {
    return {true, key, 0};
  } else if constexpr (sizeof(typename F::Bits) == sizeof(double)) {
    double value;
    std::memcpy(&value, &key, sizeof value);
    return real(value);
  } else {
    constexpr uint64_t kImplicitOne = uint64_t{1} << F::kMantissaBits;
    const int exponent = int(key >> F::kMantissaBits);
    const bool subnormal = F::kHasZero && exponent == 0;
    const uint64_t significand = subnormal ? key : key % kImplicitOne + kImplicitOne;
    return real(
        std::ldexp(double(significand), exponent + subnormal - F::kBias - F::kMantissaBits));
  }
}

template <class F>
ScanResult interpret_as(const Tally& tally, const ScanSubject& subject) {
  ScanResult result;
  result.numel = subject.count * subject.repeat;
  result.nan_count = int64_t(tally.nonfinite - tally.posinf - tally.neginf) * subject.repeat;
  result.posinf_count = int64_t(tally.posinf) * subject.repeat;
  result.neginf_count = int64_t(tally.neginf) * subject.repeat;
  if (subject.negated) std::swap(result.posinf_count, result.neginf_count);

  const uint64_t min_key = uint64_t{0} - tally.negated_min_nonzero;
  result.min_nonzero = min_key != 0 && min_key <= F::kMaxFinite ? magnitude_of<F>(min_key) : kInf;
  result.abs_min = tally.has_zero ? magnitude_of<F>(0) : result.min_nonzero;
  result.max_finite = magnitude_of<F>(tally.max_finite);
  if constexpr (std::is_same_v<F, format::E8M0>) {
    result.min_nonzero = result.abs_min;
    if (int64_t(tally.nonfinite) == subject.count) result.max_finite = real(0);
  }
  result.abs_max = tally.nonfinite ? kInf : result.max_finite;
  if (result.nan_count) result.abs_min = result.abs_max = kNaN;
  return result;
}

}  // namespace

ScanResult interpret(const Tally& tally, const ScanSubject& subject) {
  return visit_format(subject.dtype,
                      [&](auto f) { return interpret_as<decltype(f)>(tally, subject); });
}

}  // namespace pystate
