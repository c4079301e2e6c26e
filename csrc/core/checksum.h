#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/inline.h"

namespace pystate {

// The sum of a hash of each element's bits, modulo 2^64. A sum ignores the order of the elements,
// so it depends neither on the layout nor on how threads share the work.
struct Checksum {
  uint64_t sum;
};

PYSTATE_INLINE void merge(Checksum& into, const Checksum& from) { into.sum += from.sum; }

// Mixes the bits. Each step is invertible, so changing one element always changes the checksum.
PYSTATE_INLINE uint32_t scramble(uint32_t bits) {
  bits *= 0x2c1b3c6du;
  bits ^= bits >> 15;
  bits *= 0x297a2d39u;
  return bits ^ bits >> 15;
}

template <class Bits>
PYSTATE_INLINE uint64_t hash_of(Bits bits) {
  const uint64_t low = scramble(uint32_t(bits));
  return sizeof(Bits) < 8 ? low : uint64_t{scramble(uint32_t(uint64_t{bits} >> 32))} << 32 | low;
}

}  // namespace pystate
