// Gives the shim one device, which runs each launch at once.
#include "cuda_runtime.h"

namespace shim {

int current_device() { return 0; }
bool is_capturing(cudaStream_t) { return false; }

bool submit(cudaStream_t, const void*, size_t, std::function<void()> grid) {
  grid();
  return true;
}

}  // namespace shim
