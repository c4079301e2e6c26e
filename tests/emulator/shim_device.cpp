// Gives the host shim the emulator's devices and streams.
#include "cuda_runtime.h"
#include "sim.h"

namespace shim {

int current_device() { return sim::current_device(); }
bool is_capturing(cudaStream_t stream) { return sim::is_capturing(stream); }

bool submit(cudaStream_t stream, const void* argument, size_t bytes, std::function<void()> grid) {
  return sim::launch(stream, argument, bytes, std::move(grid));
}

}  // namespace shim
