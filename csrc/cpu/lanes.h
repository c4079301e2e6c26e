#pragma once

#include <cstddef>
#include <type_traits>

#include "core/stored.h"

// Loads floats of any width into SIMD vectors. Only `*_simd.cpp` files may include this header.
namespace pystate::cpu::PYSTATE_ISA {

constexpr int kLanes = PYSTATE_VECTOR_BYTES / sizeof(double);

template <class T, int kCount = kLanes>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kCount * sizeof(T))));
};
using Doubles = Lanes<double>::Vector;

template <class T>
PYSTATE_INLINE T load(const std::byte* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

template <class S>
PYSTATE_INLINE double value_at(const std::byte* data, int64_t index) {
  return S::value(load<typename S::Element>(data + index * sizeof(typename S::Element)));
}

// Converts lane by lane, because GCC compiles this loop to one instruction but
// __builtin_convertvector to several.
template <class To, class From>
PYSTATE_INLINE To widen(From narrow) {
  To wide;
#pragma GCC unroll 16
  for (size_t lane = 0; lane < sizeof wide / sizeof wide[0]; ++lane) wide[lane] = narrow[lane];
  return wide;
}

template <class S, class Real = double>
PYSTATE_INLINE auto load_lanes(const std::byte* data, int64_t index) {
  constexpr int kCount = PYSTATE_VECTOR_BYTES / sizeof(Real);
  using Element = typename S::Element;
  using Reals = typename Lanes<Real, kCount>::Vector;
  const auto raw = load<typename Lanes<Element, kCount>::Vector>(data + index * sizeof(Element));
  if constexpr (sizeof(Element) == 2) {
    using Floats = typename Lanes<float, kCount>::Vector;
    const auto bits = widen<typename Lanes<uint32_t, kCount>::Vector>(raw);
    constexpr bool kHalf = std::is_same_v<S, Stored<DType::Float16>>;
    return widen<Reals>(kHalf ? from_float16<Floats>(bits) : from_bfloat16<Floats>(bits));
  } else {
    return widen<Reals>(raw);
  }
}

}  // namespace pystate::cpu::PYSTATE_ISA
