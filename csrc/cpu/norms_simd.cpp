// This file is compiled once for each instruction set; see scan_simd.cpp.
#include "cpu/lanes.h"
#include "cpu/norms.h"

namespace pystate::cpu::PYSTATE_ISA {
namespace {

// Reading four streams at once keeps the prefetcher busy, and four separate sums hide the latency
// of additions.
constexpr int kStreams = 4;

template <class S>
void run(const std::byte* data, int64_t count, Norm& norm) {
  using Element = typename S::Element;
  const int64_t gap = count / (kStreams * kLanes) * kLanes;
  Doubles largest[kStreams] = {}, sum[kStreams] = {};
  for (int64_t i = 0; i < gap; i += kLanes) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) {
      const Doubles x = load_lanes<S>(data, i + stream * gap);
      largest[stream] = higher(largest[stream], magnitude(x));
      sum[stream] += x * x;
    }
  }
  const Doubles all_largest =
      higher(higher(largest[0], largest[1]), higher(largest[2], largest[3]));
  const Doubles all_sum = (sum[0] + sum[1]) + (sum[2] + sum[3]);
  // A local copy can stay in registers, whereas a byte pointer might alias `norm`.
  Norm total = norm;
  for (int lane = 0; lane < kLanes; ++lane) merge(total, {all_largest[lane], all_sum[lane]});
  for (int64_t i = kStreams * gap; i < count; ++i) {
    const double x = S::value(load<Element>(data + i * sizeof(Element)));
    merge(total, {magnitude(x), x * x});
  }
  norm = total;
}

}  // namespace

void norm_run(DType dtype, const std::byte* data, int64_t count, Norm& norm) {
  visit_stored(dtype, [&](auto s) { run<decltype(s)>(data, count, norm); });
}

}  // namespace pystate::cpu::PYSTATE_ISA
