#pragma once

// Stands in for CUDA's header, so that a host compiler builds csrc/cuda/*.cu unchanged. Each GPU
// thread is a fiber. A warp runs ahead of the others for as long as it can, so a missing barrier
// gives a wrong result every time.

#include <cstddef>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
#define CUDART_VERSION 13000

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = struct CUstream_st*;

namespace shim {

// What a test can set and see.
inline int multiprocessors = 1;
inline cudaError_t launch_status = cudaSuccess;
inline int launches = 0;
inline cudaStream_t last_stream = nullptr;

// The native tests define these three for a lone device, and the emulator for its own devices.
int current_device();
bool is_capturing(cudaStream_t stream);
// Runs `grid` on the stream, or returns false. `argument` is the kernel's.
bool submit(cudaStream_t stream, const void* argument, size_t bytes, std::function<void()> grid);

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void wait_for_block();
// Waits for the whole warp, and returns each lane's value.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);

}  // namespace shim

inline void __syncthreads() { shim::wait_for_block(); }

inline unsigned long long __shfl_xor_sync(unsigned mask, unsigned long long value, int distance) {
  const uint64_t* lanes = shim::exchange_in_warp(mask, value);
  return lanes[(threadIdx.x % 32) ^ distance];
}

inline int __any_sync(unsigned mask, int predicate) {
  const uint64_t* lanes = shim::exchange_in_warp(mask, predicate != 0);
  uint64_t any = 0;
  for (int lane = 0; lane < 32; ++lane) any |= lanes[lane];
  return int(any);
}

// UBSan checks the alignment here, and ASan the bounds.
template <class T>
T __ldg(const T* address) {
  return *address;
}

inline void atomicAdd(unsigned long long* address, unsigned long long value) { *address += value; }

inline void atomicAdd(double* address, double value) { *address += value; }

inline void atomicMax(unsigned long long* address, unsigned long long value) {
  if (value > *address) *address = value;
}

template <class Argument>
Argument argument_of(void (*)(Argument));

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 || block.x % 32) {
    return cudaErrorInvalidConfiguration;
  }
  if (shim::launch_status != cudaSuccess) return shim::launch_status;
  ++shim::launches;
  shim::last_stream = stream;
  const auto argument = *static_cast<decltype(argument_of(kernel))*>(arguments[0]);
  const auto run = [=] { shim::run_grid(grid.x, block.x, [&] { kernel(argument); }); };
  const bool was_accepted = shim::submit(stream, &argument, sizeof argument, run);
  return was_accepted ? cudaSuccess : cudaErrorInvalidConfiguration;
}

inline cudaError_t cudaGetDevice(int* device) {
  return *device = shim::current_device(), cudaSuccess;
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "refused by the shim"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = shim::multiprocessors, cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      shim::is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
