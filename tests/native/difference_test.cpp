// Holds one back end's difference against an oracle.
// Usage: difference_test baseline|avx2|avx512|cuda
#include "cpu/difference.h"

#include "cpu/isa.h"
#include "cuda/difference.h"
#include "harness.h"
#include "values.h"

namespace pystate::test {
namespace {

void check(bool on_cuda, DType dtype, DType other, int64_t count) {
  const Array reference(itemsize(dtype), {count}, {1}, between(0, 2) / 2);
  const Array candidate(itemsize(other), {count}, {1}, between(0, 2) / 2);
  const int last = between(0, 1) ? 7 : 4;
  Difference want;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = between(0, last), second = between(0, last);
    store(reference.at(i), dtype, kValues[first]);
    store(candidate.at(i), other, kValues[second]);
    const double x = kValues[first].number, gap = kValues[second].number - x;
    if (std::isfinite(gap)) {
      merge(want, {gap * gap, x * x, std::abs(gap), std::abs(x), 0});
    } else if (first != second) {
      want.mismatches += 1;
    }
  }
  const DifferenceJob job{reference.at(0), candidate.at(0), dtype, other, count};
  Difference got;
  if (on_cuda) {
    std::vector<Difference> partials(between(1, 3));
    cuda::difference(job, partials.data(), partials.size(), nullptr);
    for (const Difference& partial : partials) merge(got, partial);
  } else {
    got = cpu::difference(job, int(between(1, 3)));
  }
  const bool is_right = got.squares == want.squares && got.largest == want.largest &&
                        got.reference_squares == want.reference_squares &&
                        got.reference_largest == want.reference_largest &&
                        got.mismatches == want.mismatches;
  expect(is_right, "wrong difference of " + reference.describe());
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  using namespace pystate;
  const bool on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) cpu::select_isa(argv[1]);
  for (const DType dtype : test::kFloats) {
    for (int round = 0; round < 40; ++round) {
      test::check(on_cuda, dtype, test::kFloats[round % 4],
                  round < 20 ? 2 * round + 1 : test::between(100, 40'000));
    }
  }
  std::puts("all right");
}
