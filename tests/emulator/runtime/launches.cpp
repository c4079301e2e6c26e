// Kernel launches. pystate's kernels run on the host shim. torch's never run: see aten/kernel.cpp.
#include <array>
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

constexpr const char* kWho = "a pystate kernel";

// A kernel does not declare what it touches. So each device address in its argument counts as read,
// and as written if the bytes there have changed afterwards.
struct Operand {
  const void* address;
  std::array<char, 64> before;
};

std::vector<Operand> operands_in(const void* argument, size_t bytes) {
  std::vector<Operand> operands;
  for (size_t i = 0; i < bytes / sizeof(void*); ++i) {
    const void* const word = static_cast<void* const*>(argument)[i];
    if (device_of(word) != current_device()) continue;
    Operand& operand = operands.emplace_back(Operand{word, {}});
    std::memcpy(operand.before.data(), visible(word), operand.before.size());
  }
  return operands;
}

// Outside a dry run, a launch of torch's would leave garbage in its result, so it must be loud.
cudaError_t launch_of_torch() {
  return is_dry_run ? cudaSuccess : fail(cudaErrorNoKernelImageForDevice);
}

}  // namespace

thread_local bool is_dry_run = false;

bool launch(Stream stream, const void* argument, size_t bytes, Work kernel) {
  const auto lock = lock_machine();
  const int device = current_device();
  if (resolve(stream)->device != device || has_asserted()) return false;
  count(kLaunches);
  const auto run = [=] { with_memory_accessible(device, kernel); };
  if (is_capturing(stream)) {
    capture(stream, run);
    return true;
  }
  const std::vector<Operand> operands = operands_in(argument, bytes);
  for (const Operand& operand : operands) touch(stream, operand.address, 1, Access::Read, kWho);
  run();
  for (const auto& [address, before] : operands) {
    if (std::memcmp(before.data(), visible(address), before.size()) != 0) {
      touch(stream, address, 1, Access::Write, kWho);
    }
  }
  return true;
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_of_torch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return launch_of_torch();
}

cudaError_t cudaLaunchCooperativeKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_of_torch();
}

// CUDA 13 compiles <<< >>> to these four.
cudaError_t __cudaLaunchKernel() { return launch_of_torch(); }
cudaError_t __cudaPushCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }

cudaError_t __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

}  // extern "C"
