// Holds one back end's scan against an oracle that decodes every element on its own.
// Usage: scan_test baseline|avx2|avx512|cuda
#include "cpu/scan.h"

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "core/scan_result.h"
#include "cpu/isa.h"
#include "cuda/scan.h"
#include "harness.h"

namespace pystate::test {
namespace {

enum class Kind { Bool, Unsigned, Signed, Ieee, NanOnTop, NanAtMinusZero, BareExponent };

struct Type {
  DType dtype;
  Kind kind;
  int bits;
  int mantissa_bits = 0;
  int bias = 0;
};

constexpr Type kTypes[] = {
    {DType::Float32, Kind::Ieee, 32, 23, 127},
    {DType::Float16, Kind::Ieee, 16, 10, 15},
    {DType::Float8E5M2, Kind::Ieee, 8, 2, 15},
    {DType::Float64, Kind::Ieee, 64, 52, 1023},
    {DType::BFloat16, Kind::Ieee, 16, 7, 127},
    {DType::Float8E4M3FN, Kind::NanOnTop, 8, 3, 7},
    {DType::Float8E4M3FNUZ, Kind::NanAtMinusZero, 8, 3, 8},
    {DType::Float8E5M2FNUZ, Kind::NanAtMinusZero, 8, 2, 16},
    {DType::Float8E8M0FNU, Kind::BareExponent, 8, 0, 127},
    {DType::Bool, Kind::Bool, 8},
    {DType::UInt8, Kind::Unsigned, 8},
    {DType::UInt16, Kind::Unsigned, 16},
    {DType::UInt32, Kind::Unsigned, 32},
    {DType::UInt64, Kind::Unsigned, 64},
    {DType::Int8, Kind::Signed, 8},
    {DType::Int16, Kind::Signed, 16},
    {DType::Int32, Kind::Signed, 32},
    {DType::Int64, Kind::Signed, 64},
};
constexpr int kTypesOfEachWidth = 4;  // the first ones

long double decode(const Type& type, const std::byte* at) {
  uint64_t bits = 0;
  std::memcpy(&bits, at, type.bits / 8);
  const uint64_t sign = uint64_t{1} << (type.bits - 1), rest = bits & (sign - 1);
  if (type.kind == Kind::Bool) return bits != 0;
  if (type.kind == Kind::Unsigned) return bits;
  if (type.kind == Kind::Signed) return (long double)rest - (long double)(bits & sign);
  if (type.kind == Kind::BareExponent) return bits == 255 ? NAN : ldexpl(1, int(bits) - type.bias);
  if (type.kind == Kind::NanOnTop && rest == sign - 1) return NAN;
  if (type.kind == Kind::NanAtMinusZero && bits == sign) return NAN;
  const uint64_t exponent = rest >> type.mantissa_bits;
  const long double fraction = ldexpl(rest - (exponent << type.mantissa_bits), -type.mantissa_bits);
  long double magnitude =
      exponent ? ldexpl(1 + fraction, int(exponent) - type.bias) : ldexpl(fraction, 1 - type.bias);
  if (type.kind == Kind::Ieee && exponent == (sign - 1) >> type.mantissa_bits) {
    magnitude = fraction == 0 ? INFINITY : NAN;
  }
  return bits & sign ? -magnitude : magnitude;
}

struct Case {
  Type type;
  Array array;

  void set(int64_t distance, uint64_t bits) {
    std::memcpy(array.at(distance), &bits, type.bits / 8);
  }
};

void compare(const Case& c, const ScanResult& result) {
  long double abs_min = INFINITY, abs_max = 0, min_nonzero = INFINITY, max_finite = 0;
  int64_t nans = 0, posinfs = 0, neginfs = 0;
  const int64_t numel = c.array.view().numel();
  for (int64_t i = 0; i < numel; ++i) {
    const long double value = decode(c.type, c.array.element(i)), magnitude = fabsl(value);
    nans += std::isnan(value);
    posinfs += value == INFINITY;
    neginfs += value == -INFINITY;
    if (magnitude < abs_min) abs_min = magnitude;
    if (magnitude > abs_max) abs_max = magnitude;
    if (magnitude < min_nonzero && magnitude != 0) min_nonzero = magnitude;
    if (magnitude > max_finite && magnitude != INFINITY) max_finite = magnitude;
  }
  if (nans) abs_min = abs_max = NAN;
  const auto same = [](const Magnitude& got, long double wanted) {
    const long double value = got.is_integer ? (long double)got.integer : (long double)got.real;
    return value == wanted || (std::isnan(value) && std::isnan(wanted));
  };
  expect(same(result.abs_min, abs_min) && same(result.abs_max, abs_max) &&
             same(result.min_nonzero, min_nonzero) && same(result.max_finite, max_finite) &&
             result.nan_count == nans && result.posinf_count == posinfs &&
             result.neginf_count == neginfs && result.numel == numel,
         "wrong scan of dtype " + std::to_string(int(c.type.dtype)) + ", " + c.array.describe());
}

bool on_cuda = false;
int a_stream = 0;

void check(const std::vector<Case>& cases) {
  std::vector<ScanPlan> plans;
  for (const Case& c : cases) plans.push_back(plan_scan(c.array.view(), c.type.dtype));
  std::vector<Tally> tallies(cases.size()), others(cases.size());
  cpu::scan(plans.data(), others.data(), plans.size(), 1);
  if (on_cuda) {
    cuda::scan(plans.data(), tallies.data(), plans.size(), &a_stream);
    expect(static_cast<void*>(shim::last_stream) == &a_stream, "launched on another stream");
  } else {
    cpu::scan(plans.data(), tallies.data(), plans.size(), 3);
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    compare(cases[i], interpret(tallies[i], {plans[i], false}));
    expect(std::memcmp(&tallies[i], &others[i], sizeof(Tally)) == 0, "not bit-identical");
  }
}

Case row_of(const Type& type, int64_t length, int64_t offset = 0) {
  return {type, Array(type.bits / 8, {length}, {1}, offset)};
}

// Either any bits, or tame ones with a few outliers that each decide a result.
Case randomised(Case c) {
  const bool tame = between(0, 3);
  const uint64_t sign = uint64_t{1} << (c.type.bits - 1);
  for (int64_t i = 0; i < c.array.extent; ++i) {
    const uint64_t bits = random_bits();
    c.set(i, tame ? (bits & sign) | sign / 4 | (bits & (sign / 8 - 1)) : bits);
  }
  const uint64_t inf = (sign - 1) >> c.type.mantissa_bits << c.type.mantissa_bits;
  const uint64_t outliers[] = {0, 1, sign, sign - 1, ~uint64_t{0}, inf, inf - 1, inf | sign};
  for (int64_t n = c.array.extent ? between(0, 3) : 0; n > 0; --n) {
    c.set(between(0, c.array.extent - 1), outliers[between(0, 7)]);
  }
  return c;
}

// All NaN, so that the count gives away any element that is skipped or read twice.
Case all_nan(Case c) {
  std::memset(c.array.at(0), 0xff, c.array.extent * c.array.itemsize);
  return c;
}

void every_head_and_tail() {
  for (int t = 0; t < kTypesOfEachWidth; ++t) {
    const int lanes = (on_cuda ? 16 : 64) * 8 / kTypes[t].bits;
    std::vector<Case> cases;
    for (int offset = 0; offset < lanes; offset += 1 + lanes / 8) {
      for (int length = 0; length < (on_cuda ? 2 : 6) * lanes + 2; ++length) {
        cases.push_back(all_nan(row_of(kTypes[t], length, offset)));
        if (!on_cuda) cases.push_back(randomised(row_of(kTypes[t], length, offset)));
      }
    }
    check(cases);
  }
}

void every_narrow_pattern() {
  std::vector<Case> cases;
  for (const Type& type : kTypes) {
    if (type.bits > 16) continue;
    cases.push_back(row_of(type, 1 << type.bits));
    for (int bits = 0; bits < 1 << type.bits; ++bits) cases.back().set(bits, bits);
  }
  check(cases);
}

void random_layouts() {
  for (int round = 0; round < (on_cuda ? 4 : 40); ++round) {
    std::vector<Case> cases;
    for (int n = 0; n < 4; ++n) {
      for (const Type& type : kTypes) {
        std::vector<int64_t> shape(between(0, 4));
        for (int64_t& size : shape) size = between(0, 30) ? between(1, 6) : 0;
        if (!shape.empty()) shape.back() = between(0, 1) ? 16 * between(1, 20) : between(1, 300);
        cases.push_back(randomised({type, random_layout(type.bits / 8, shape)}));
      }
    }
    check(cases);
  }
}

void long_tensors() {
  // The last is long enough to reach the limit on blocks, beyond which each takes more strides.
  check({all_nan(row_of(kTypes[2], 200'003, 5)), randomised(row_of(kTypes[0], 100'001, 1)),
         all_nan({kTypes[1], Array(2, {300, 128}, {256, 1})}),
         all_nan({kTypes[0], Array(4, {301, 70}, {211, 3})}),
         all_nan(row_of(kTypes[3], 300'001, 1))});
  // Rows of several segments: odd ones, as in logits[:, :-1], and some with gaps.
  check({all_nan({kTypes[1], Array(2, {2, 2, 50'257}, {3 * 50'259, 50'259, 1})}),
         all_nan({kTypes[0], Array(4, {3, 9001}, {20'000, 2})})});
}

void most_dimensions() {
  std::vector<int64_t> strides;
  for (int d = 0; d < 12; ++d) strides.push_back(2 * d + 3);
  std::vector<Case> cases;
  for (int n = 0; n < 8; ++n) {
    cases.push_back(randomised({kTypes[0], Array(4, std::vector<int64_t>(12, 2), strides)}));
  }
  check(cases);
}

void launches() {
  const auto launches_for = [](int count) {
    std::vector<Case> cases;
    for (int i = 0; i < count; ++i) cases.push_back(randomised(row_of(kTypes[i % 18], 50)));
    const int before = shim::launches;
    check(cases);
    return shim::launches - before;
  };
  expect(launches_for(18) == 1, "one launch must take every dtype together");
  expect(launches_for(500) <= 4, "500 tensors must take a few launches");

  shim::launch_status = cudaErrorNoKernelImageForDevice;
  try {
    launches_for(1);
    expect(false, "a failed launch went unnoticed");
  } catch (const std::runtime_error& error) {
    expect(std::strstr(error.what(), "cudaLaunchKernel"), "the error must name the call");
  }
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  using namespace pystate::test;
  on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) pystate::cpu::select_isa(argv[1]);
  every_head_and_tail();
  every_narrow_pattern();
  random_layouts();
  long_tensors();
  most_dimensions();
  if (on_cuda) launches();
  std::puts("all right");
}
