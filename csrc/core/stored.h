#pragma once

#include <cstdint>
#include <cstring>

#include "core/tally.h"

// Decodes fp16, bf16, fp32 and fp64 elements, for the kernels that do arithmetic on their values.
namespace pystate {

template <class To, class From>
PYSTATE_INLINE To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `Word` is a uint32_t, or a vector of them, with the element in the low 16 bits. `Float` is a
// float, or a vector with the same number of lanes.
template <class Float, class Word>
PYSTATE_INLINE Float from_bfloat16(Word bits) {
  return reinterpret<Float>(Word(bits << 16));
}

// Converts fp16 to float without using a subnormal operand, which would be slow or be flushed to
// zero.
template <class Float, class Word>
PYSTATE_INLINE Float from_float16(Word bits) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Word exponent = bits & 0x7c00, normal = ((bits & 0x7fff) << 13) + kRebias;
  const Word subnormal = reinterpret<Word>(reinterpret<Float>(Word(normal + (1 << 23))) - 0x1p-14f);
  const Word magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + kRebias : normal;
  return reinterpret<Float>(Word(magnitude | (bits & 0x8000) << 16));
}

template <class V>
PYSTATE_INLINE V magnitude(V x) {
  return higher(x, -x);
}

template <DType Type>
struct Stored {
  using Element = uint16_t;
  static PYSTATE_INLINE float value(Element bits) {
    return Type == DType::Float16 ? from_float16<float>(uint32_t{bits})
                                  : from_bfloat16<float>(uint32_t{bits});
  }
};

template <class T>
struct StoredAsIs {
  using Element = T;
  static PYSTATE_INLINE T value(Element element) { return element; }
};
template <>
struct Stored<DType::Float32> : StoredAsIs<float> {};
template <>
struct Stored<DType::Float64> : StoredAsIs<double> {};

// Returns the magnitude at which an element counts as *extreme*. Such an element is taken to be a
// mask value (like an attention mask's finfo.min) or an overflow, and would dominate a norm.
PYSTATE_INLINE double extreme_of(DType dtype) {
  if (dtype == DType::Float16) return 0x1p15;
  return dtype == DType::Float64 ? 0x1p511 : 0x1p127;  // Both squares fit in a double.
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
PYSTATE_INLINE auto visit_stored(DType dtype, Visitor&& visitor) {
  if (dtype == DType::Float32) return visitor(Stored<DType::Float32>{});
  if (dtype == DType::Float16) return visitor(Stored<DType::Float16>{});
  if (dtype == DType::BFloat16) return visitor(Stored<DType::BFloat16>{});
  return visitor(Stored<DType::Float64>{});
}

}  // namespace pystate
