#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace pystate::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or the next call would report it again.
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

// Launches `kernel` with all its work described in one argument, so a launch needs no allocation
// and no separate copy. It calls cudaLaunchKernel instead of using <<< >>>, so that a host compiler
// can build the same source.
template <class Argument>
void launch(void (*kernel)(Argument), unsigned blocks, unsigned threads, Argument& argument,
            Stream stream) {
  static_assert(sizeof(Argument) <= 4096, "older drivers take 4 KB of kernel arguments");
  void* arguments[] = {&argument};
  // The template argument is explicit because CUDA 12.4 cannot deduce it.
  check(cudaLaunchKernel<void(Argument)>(kernel, dim3(blocks), dim3(threads), arguments, 0,
                                         static_cast<cudaStream_t>(stream)),
        "cudaLaunchKernel");
}

// Merges the results of a block's threads in a fixed order. Every thread of the block must call it,
// and only thread 0 receives the total.
template <int Threads, class Result>
__device__ __forceinline__ Result merge_in_block(Result own) {
  // The array holds plain doubles because shared memory cannot use Result's member initialisers.
  __shared__ double shared[Threads][sizeof own / sizeof(double)];
  for (unsigned half = Threads / 2; half > 0; half /= 2) {
    const unsigned thread = threadIdx.x;
    if (half <= thread && thread < 2 * half) memcpy(shared[thread], &own, sizeof own);
    __syncthreads();
    if (thread < half) {
      Result other;
      memcpy(static_cast<void*>(&other), shared[thread + half], sizeof other);
      merge(own, other);
    }
  }
  return own;
}

// Returns this block's task: the last index i < count with tasks[i].first_block <= blockIdx.x.
template <class Task>
__device__ __forceinline__ int task_of_this_block(const Task* tasks, int count) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (tasks[middle].first_block <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

template <class Task>
__device__ __forceinline__ uint32_t blocks_of_task(const Task* tasks, int count, int index) {
  return (index + 1 < count ? tasks[index + 1].first_block : gridDim.x) - tasks[index].first_block;
}

}  // namespace pystate::cuda
