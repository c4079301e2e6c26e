// Holds one back end's norms against an oracle that sums in long double.
// Usage: norms_test baseline|avx2|avx512|cuda
#include "cpu/norms.h"

#include <cmath>

#include "cpu/isa.h"
#include "cuda/norms.h"
#include "harness.h"

namespace pystate::test {
namespace {

struct Format {
  DType dtype;
  int bits, mantissa_bits, bias;
};
constexpr Format kFormats[] = {{DType::Float16, 16, 10, 15},
                               {DType::BFloat16, 16, 7, 127},
                               {DType::Float32, 32, 23, 127},
                               {DType::Float64, 64, 52, 1023}};

struct Case {
  Format format;
  Array array;
  std::vector<long double> magnitudes;  // by distance in memory

  void set(int64_t distance, uint64_t exponent, uint64_t mantissa) {
    const int shift = format.mantissa_bits;
    const uint64_t bits = random_bits() % 2 << (format.bits - 1) | exponent << shift | mantissa;
    memcpy(array.at(distance), &bits, array.itemsize);
    const long double fraction = ldexpl(mantissa, -shift) + (exponent != 0);
    magnitudes[distance] = ldexpl(fraction, std::max<int>(exponent, 1) - format.bias);
    if (int(exponent) == 2 * format.bias + 1) magnitudes[distance] = mantissa ? NAN : INFINITY;
  }
};

// Values of one order of magnitude, which is often the dtype's lowest or highest.
Case random_case(const Format& format, const std::vector<int64_t>& shape) {
  Case c{format, random_layout(format.bits / 8, shape), {}};
  c.magnitudes.resize(c.array.extent);
  const int reach = std::min(format.bias, 400);  // the squares of fp64 have to fit a double
  const int exponent = format.bias + int(between(-1, 1)) * (reach - 1);
  for (int64_t i = 0; i < c.array.extent; ++i) {
    c.set(i, exponent + between(-1, 1), random_bits() >> (64 - format.mantissa_bits));
  }
  for (int64_t n = c.array.extent ? between(-3, 2) : 0; n > 0; --n) {
    c.set(between(0, c.array.extent - 1), 2 * format.bias + 1, between(0, 1));
  }
  return c;
}

void compare(const Case& c, const Norm& got) {
  long double largest = 0, sum = 0;
  for (int64_t i = 0; i < c.array.view().numel(); ++i) {
    const long double x = c.magnitudes[(c.array.element(i) - c.array.at(0)) / c.array.itemsize];
    largest = fmaxl(largest, x);
    sum += x * x;
  }
  const bool close =
      std::isinf(sum) ? got.sum_squares == sum : fabsl(got.sum_squares - sum) <= 1e-6 * sum;
  expect(std::isnan(sum) ? std::isnan(got.largest) && std::isnan(got.sum_squares)
                         : got.largest == largest && close,
         "wrong norm of dtype " + std::to_string(int(c.format.dtype)) + ", " + c.array.describe());
}

void check(bool on_cuda, int round) {
  std::vector<Case> cases;
  std::vector<ScanPlan> plans;
  while (cases.size() < 40) {
    std::vector<int64_t> shape(between(0, 2), between(1, 5));
    shape.push_back(cases.empty()   ? 20'000 + round
                    : between(0, 1) ? 16 * between(0, 20)
                                    : between(1, 99));
    Case c = random_case(kFormats[(cases.size() + round) % 4], shape);
    const ScanPlan plan = plan_scan(c.array.view(), c.format.dtype);
    if (plan.repeat != 1) continue;
    cases.push_back(c);
    plans.push_back(plan);
  }
  plans.emplace_back();  // which stands for a gradient that is None
  std::vector<Norm> records(plans.size());
  if (on_cuda) {
    cuda::norms(plans.data(), records.data(), plans.size(), nullptr);
  } else {
    cpu::norms(plans.data(), records.data(), plans.size(), 1 + round % 3);
  }
  for (size_t i = 0; i < cases.size(); ++i) compare(cases[i], records[i]);
  expect(records.back().largest == 0 && records.back().sum_squares == 0, "wrong norm of nothing");
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  const bool on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) pystate::cpu::select_isa(argv[1]);
  for (int round = 0; round < 8; ++round) pystate::test::check(on_cuda, round);
  std::puts("all right");
}
