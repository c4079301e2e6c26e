// Holds one back end's sketch against an oracle.
// Usage: sketch_test baseline|avx2|avx512|cuda
#include "cpu/sketch.h"

#include "cpu/isa.h"
#include "cuda/sketch.h"
#include "harness.h"
#include "values.h"

namespace pystate::test {
namespace {

void check(bool on_cuda, DType dtype, int64_t count) {
  const Array array(itemsize(dtype), {count}, {1}, between(0, 2) / 2);
  const int last = between(0, 1) ? 7 : 4;
  Sketch want;
  for (int64_t i = 0; i < count; ++i) {
    const Value value = kValues[between(0, last)];
    store(array.at(i), dtype, value);
    want.checksum += visit_stored(dtype, [&](auto s) {
      typename decltype(s)::Element element;
      memcpy(&element, array.at(i), sizeof element);
      return hash_at(element, uint32_t(i));
    });
    if (const double x = value.number; std::isfinite(x)) {
      want.buckets[i % 32] += signs_of_row(i / 32) & 1u << i % 32 ? -x : x;
      want.squares += x * x;
      want.largest = std::max(want.largest, std::abs(x));
    } else {
      want.nonfinite = want.extremes += 1;
    }
  }
  const SketchJob job{array.at(0), dtype, count};
  Sketch got;
  if (on_cuda) {
    std::vector<Sketch> partials(between(1, 3));
    cuda::sketch(job, partials.data(), partials.size(), nullptr);
    for (const Sketch& partial : partials) merge(got, partial);
  } else {
    got = cpu::sketch(job, int(between(1, 3)));
  }
  expect(memcmp(&got, &want, sizeof got) == 0, "wrong sketch of " + array.describe());
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  using namespace pystate;
  const bool on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) cpu::select_isa(argv[1]);
  for (const DType dtype : test::kFloats) {
    for (int round = 0; round < 40; ++round) {
      test::check(on_cuda, dtype, round < 20 ? 2 * round + 1 : test::between(100, 40'000));
    }
  }
  std::puts("all right");
}
