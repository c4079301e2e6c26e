// This file is compiled once for each instruction set; see scan_simd.cpp.
#include "cpu/checksum.h"
#include "cpu/lanes.h"

namespace pystate::cpu::PYSTATE_ISA {

void checksum_run(DType dtype, const std::byte* data, int64_t count, Checksum& checksum) {
  visit_format(dtype, [&](auto format) {
    using Bits = typename decltype(format)::Bits;
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += hash_of(load<Bits>(data + i * sizeof(Bits)));
    checksum.sum += sum;
  });
}

}  // namespace pystate::cpu::PYSTATE_ISA
