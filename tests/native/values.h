#pragma once

#include <cmath>

#include "core/moments.h"

// Values that every float type holds. The first five are small integers, so their sums are exact.
namespace pystate::test {

constexpr DType kFloats[] = {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};

struct Value {
  double number;
  uint16_t half;
};
constexpr Value kValues[] = {{0, 0},      {1, 0x3c00},         {-2, 0xc000},         {3, 0x4200},
                             {8, 0x4800}, {kInfinity, 0x7c00}, {-kInfinity, 0xfc00}, {NAN, 0x7e00}};

inline void store(std::byte* at, DType dtype, const Value& value) {
  const float single = float(value.number);
  const uint16_t brain = uint16_t(reinterpret<uint32_t>(single) >> 16);
  if (dtype == DType::Float64) memcpy(at, &value.number, 8);
  if (dtype == DType::Float32) memcpy(at, &single, 4);
  if (dtype == DType::Float16) memcpy(at, &value.half, 2);
  if (dtype == DType::BFloat16) memcpy(at, &brain, 2);
}

}  // namespace pystate::test
