#pragma once

#include <cstdint>

#include "core/inline.h"

namespace pystate {

enum class DType : uint8_t {
  Bool,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

// A format describes the bits of one dtype, and maps them to a *key*: an unsigned integer that
// sorts in the same order as the element's magnitude. The keys of inf and NaN are above kMaxFinite.
// `V` is Bits, a wider unsigned integer that holds Bits, or a SIMD vector of Bits.
namespace format {

template <class B>
struct Unsigned {
  using Bits = B;
  static constexpr bool kFloat = false;
  static constexpr bool kHasInf = false;
  static constexpr Bits kMaxFinite = Bits(~Bits(0));
  static constexpr Bits kSign = Bits(Bits(1) << (8 * sizeof(Bits) - 1));

  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    return bits;
  }
};

struct Bool : Unsigned<uint8_t> {
  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    return bits > 1 ? V(V{} + 1) : bits;
  }
};

template <class B>
struct Signed : Unsigned<B> {
  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    // Read as unsigned, the smaller of x and -x is the magnitude, even for the lowest value.
    const V negated = V((V{} - bits) & Unsigned<B>::kMaxFinite);
    return negated < bits ? negated : bits;
  }
};

template <class B, int MantissaBits, int Bias, B MaxFinite, bool HasInf>
struct Float : Unsigned<B> {
  static constexpr bool kFloat = true;
  static constexpr bool kHasInf = HasInf;
  static constexpr bool kHasZero = true;
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = Bias;
  static constexpr B kMaxFinite = MaxFinite;
  static constexpr B kPosInf = B(MaxFinite + 1);
  static constexpr B kNegInf = B(kPosInf | Unsigned<B>::kSign);

  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    return V(bits & B(Unsigned<B>::kSign - 1));
  }
};

// The "fnuz" formats use the bit pattern of negative zero for their only NaN.
template <int MantissaBits, int Bias>
struct Fnuz : Float<uint8_t, MantissaBits, Bias, 0x7f, false> {
  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    return bits == 0x80 ? bits : V(bits & 0x7f);
  }
};

// This format is only an exponent. It has no sign and no zero: key 0 means 2^-127.
struct E8M0 : Float<uint8_t, 0, 127, 0xfe, false> {
  static constexpr bool kHasZero = false;

  template <class V>
  static PYSTATE_INLINE V key(V bits) {
    return bits;
  }
};

}  // namespace format

// Calls `visitor` with an instance of the format type that describes `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
PYSTATE_INLINE auto visit_format(DType dtype, Visitor&& visitor) {
  using namespace format;
  // clang-format off
  switch (dtype) {
    case DType::Bool:           return visitor(Bool{});
    case DType::UInt8:          return visitor(Unsigned<uint8_t>{});
    case DType::UInt16:         return visitor(Unsigned<uint16_t>{});
    case DType::UInt32:         return visitor(Unsigned<uint32_t>{});
    case DType::UInt64:         return visitor(Unsigned<uint64_t>{});
    case DType::Int8:           return visitor(Signed<uint8_t>{});
    case DType::Int16:          return visitor(Signed<uint16_t>{});
    case DType::Int32:          return visitor(Signed<uint32_t>{});
    case DType::Int64:          return visitor(Signed<uint64_t>{});
    case DType::Float8E4M3FN:   return visitor(Float<uint8_t, 3, 7, 0x7e, false>{});
    case DType::Float8E4M3FNUZ: return visitor(Fnuz<3, 8>{});
    case DType::Float8E5M2:     return visitor(Float<uint8_t, 2, 15, 0x7b, true>{});
    case DType::Float8E5M2FNUZ: return visitor(Fnuz<2, 16>{});
    case DType::Float8E8M0FNU:  return visitor(E8M0{});
    case DType::Float16:        return visitor(Float<uint16_t, 10, 15, 0x7bff, true>{});
    case DType::BFloat16:       return visitor(Float<uint16_t, 7, 127, 0x7f7f, true>{});
    case DType::Float32:        return visitor(Float<uint32_t, 23, 127, 0x7f7fffff, true>{});
    case DType::Float64:        break;
  }
  // clang-format on
  return visitor(Float<uint64_t, 52, 1023, 0x7fefffffffffffff, true>{});
}

inline int itemsize(DType dtype) {
  return visit_format(dtype, [](auto f) { return int(sizeof(typename decltype(f)::Bits)); });
}

}  // namespace pystate
