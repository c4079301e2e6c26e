// Holds one back end's stats against an oracle. The values are small integers, so sums are exact.
// Usage: stats_test baseline|avx2|avx512|cuda
#include "cpu/stats.h"

#include <cmath>

#include "cpu/isa.h"
#include "cuda/stats.h"
#include "harness.h"
#include "values.h"

namespace pystate::test {
namespace {

void check(bool on_cuda, DType dtype, int64_t count) {
  const int size = itemsize(dtype);
  const Array now(size, {count}, {1}, between(0, 1)), before(size, {count}, {1}, between(0, 3) / 3);
  const bool compared = between(0, 1), dirty = between(0, 1);
  // Bounds that float32 would round to 1 and 3 leave those values out.
  const double low = 1 + 1e-12 * between(-1, 1), high = 3 + 1e-12 * between(-1, 1);
  Moments want;
  for (int64_t i = 0; i < count; ++i) {
    const Value value = kValues[between(0, dirty ? 7 : 4)], previous = kValues[between(0, 4)];
    store(now.at(i), dtype, value);
    store(before.at(i), dtype, previous);
    const double x = value.number, change = std::abs(x - previous.number);
    (std::isnan(x) ? want.nans : x > 0 ? want.posinfs : want.neginfs) += !std::isfinite(x);
    if (std::isfinite(x)) {
      merge(want, {x, x, x, std::abs(x), double(x == 0), double(low <= x && x <= high)});
    }
    if (compared) {
      want.abs_change += change;
      want.previous_abs_sum += std::abs(previous.number);
      want.close += change <= 1 + std::abs(previous.number) / 2;
    }
  }
  const StatsJob job{now.at(0), compared ? before.at(0) : nullptr, count, dtype, low, high, 0.5, 1};
  Moments got;
  if (on_cuda) {
    std::vector<Moments> partials(between(1, 3));
    cuda::stats(job, partials.data(), partials.size(), nullptr);
    for (const Moments& partial : partials) merge(got, partial);
  } else {
    got = cpu::stats(job, int(between(1, 3)));
  }
  if (std::isnan(got.abs_change) && std::isnan(want.abs_change)) got.abs_change = want.abs_change;
  expect(memcmp(&got, &want, sizeof got) == 0, "wrong stats of " + now.describe());
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  using namespace pystate;
  const bool on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) cpu::select_isa(argv[1]);
  for (const DType dtype : test::kFloats) {
    for (int round = 0; round < 40; ++round) {
      test::check(on_cuda, dtype, round < 20 ? round + 1 : test::between(100, 40'000));
    }
  }
  std::puts("all right");
}
