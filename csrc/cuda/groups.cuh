#pragma once

#include "core/stored.h"
#include "cuda/launch.cuh"

// Loads for the kernels that need each element's index. A thread reads one *group* of eight
// consecutive elements at a time.
namespace pystate::cuda {

constexpr int kGroupSize = 8;

template <class S>
struct Group {
  typename S::Element elements[kGroupSize];
};

__device__ __forceinline__ bool is_aligned(const std::byte* data) {
  return uintptr_t(data) % sizeof(uint4) == 0;
}

// Loads one group with vector loads. All eight elements must exist, and `data` must be aligned.
template <class S>
__device__ __forceinline__ Group<S> load_group(const std::byte* data, int64_t group) {
  constexpr int kLoads = sizeof(Group<S>) / sizeof(uint4);
  struct {
    uint4 parts[kLoads];
  } raw;
#pragma unroll
  for (int part = 0; part < kLoads; ++part) {
    raw.parts[part] = __ldg(reinterpret_cast<const uint4*>(data) + group * kLoads + part);
  }
  return reinterpret<Group<S>>(raw);
}

template <class S>
__device__ __forceinline__ typename S::Element load_element(const std::byte* data, int64_t index) {
  return __ldg(reinterpret_cast<const typename S::Element*>(data) + index);
}

}  // namespace pystate::cuda
