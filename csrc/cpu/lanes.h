#pragma once

#include <cstddef>
#include <type_traits>

#include "core/stored.h"

// Loads floats of any width as a vector of doubles. Only for the `*_simd.cpp` files.
namespace pystate::cpu::PYSTATE_ISA {

constexpr int kLanes = PYSTATE_VECTOR_BYTES / sizeof(double);

template <class T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));
};
using Doubles = Lanes<double>::Vector;

template <class T>
PYSTATE_INLINE T load(const std::byte* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

// Lane by lane, as GCC makes one instruction of this but several of __builtin_convertvector.
template <class To, class From>
PYSTATE_INLINE To widen(From narrow) {
  To wide;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = narrow[lane];
  return wide;
}

template <class S>
PYSTATE_INLINE Doubles load_lanes(const std::byte* data, int64_t index) {
  using Element = typename S::Element;
  const auto raw = load<typename Lanes<Element>::Vector>(data + index * sizeof(Element));
  if constexpr (sizeof(Element) == 2) {
    using Floats = Lanes<float>::Vector;
    const auto bits = widen<Lanes<uint32_t>::Vector>(raw);
    constexpr bool kHalf = std::is_same_v<S, Stored<DType::Float16>>;
    return widen<Doubles>(kHalf ? from_float16<Floats>(bits) : from_bfloat16<Floats>(bits));
  } else {
    return widen<Doubles>(raw);
  }
}

}  // namespace pystate::cpu::PYSTATE_ISA
