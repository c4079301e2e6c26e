// Holds one back end's checksums against a plain loop over the elements.
// Usage: checksum_test baseline|avx2|avx512|cuda
#include "cpu/checksum.h"

#include <cstring>

#include "cpu/isa.h"
#include "cuda/checksum.h"
#include "harness.h"

namespace pystate::test {
namespace {

constexpr std::pair<DType, int> kFormats[] = {
    {DType::Int8, 1}, {DType::BFloat16, 2}, {DType::Float32, 4}, {DType::Float64, 8}};

uint64_t oracle(const Array& array) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < array.view().numel(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, array.element(i), array.itemsize);
    sum += hash_of(bits);
  }
  return sum;
}

void check(bool on_cuda, int round) {
  std::vector<Array> arrays;
  std::vector<ScanPlan> plans;
  while (arrays.size() < 40) {
    std::vector<int64_t> shape(between(0, 2), between(1, 5));
    shape.push_back(arrays.empty()  ? 20'000 + round
                    : between(0, 1) ? 16 * between(0, 20)
                                    : between(1, 99));
    const auto [dtype, itemsize] = kFormats[(arrays.size() + round) % 4];
    Array array = random_layout(itemsize, shape);
    for (int64_t i = 0; i < array.extent; ++i) {
      const uint64_t bits = random_bits();
      std::memcpy(array.at(i), &bits, itemsize);
    }
    const ScanPlan plan = plan_scan(array.view(), dtype);
    if (plan.repeat != 1) continue;
    arrays.push_back(array);
    plans.push_back(plan);
  }
  std::vector<Checksum> records(plans.size());
  if (on_cuda) {
    cuda::checksums(plans.data(), records.data(), plans.size(), nullptr);
  } else {
    cpu::checksums(plans.data(), records.data(), plans.size(), 1 + round % 3);
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    expect(records[i].sum == oracle(arrays[i]), "wrong checksum of " + arrays[i].describe());
  }
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  const bool on_cuda = argv[1] == std::string("cuda");
  if (!on_cuda) pystate::cpu::select_isa(argv[1]);
  for (int round = 0; round < 4; ++round) pystate::test::check(on_cuda, round);
  std::puts("all right");
}
