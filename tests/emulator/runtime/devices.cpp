// The emulated devices: their number, properties and contexts, the errors, and the counters.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

// The devices claim to be A100s, but with few multiprocessors, so that grids stay small.
constexpr int kComputeCapability = 8;
constexpr int kMultiprocessors = 2;
constexpr int kWarpSize = 32;
constexpr int kThreadsPerBlock = 1024;

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<long> counters[kCounters];
std::atomic<bool> has_context[kMostDevices];
std::atomic<bool> asserted;

int device_count() {
  const long devices = setting("CUDASIM_DEVICES", 1);
  if (devices > kMostDevices) {
    std::fprintf(stderr, "cudasim: CUDASIM_DEVICES must be at most %d.\n", int(kMostDevices));
    std::_Exit(2);
  }
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return devices;
  // All devices are alike, so only the length of the list matters. It ends at an unknown index.
  int visible = 0;
  for (char* end = nullptr; visible < devices; ++visible, variable = end + (*end == ',')) {
    const long index = std::strtol(variable, &end, 10);
    if (end == variable || index < 0 || index >= devices) break;
  }
  return visible;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_machine() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

long setting(const char* name, long usual) {
  const char* text = std::getenv(name);
  if (!text || !*text) return usual;
  char* end = nullptr;
  const long value = std::strtol(text, &end, 10);
  if (*end || value < 0) {
    std::fprintf(stderr, "cudasim: %s is '%s', but must be a whole number.\n", name, text);
    std::_Exit(2);
  }
  return value;
}

size_t memory_of_a_device() { return setting("CUDASIM_MEMORY_MB", 4096) * kMiB; }
long count(Counter counter, long amount) { return counters[counter] += amount; }
void count_operation() { count(kOps); }
cudaError_t fail(cudaError_t error) { return last_error = error; }
int current_device() { return current; }
void create_context() { has_context[current] = true; }
bool has_asserted() { return asserted; }

}  // namespace sim

using namespace sim;

extern "C" {

long cudasim_counter(int index) { return counters[index]; }
void cudasim_device_assert() { asserted = true; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

// Since CUDA 12, this creates the device's context.
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current = device;
  create_context();
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &has_context[current];
  return 0;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  std::snprintf(id, length, "0000:0%d:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = kComputeCapability;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      break;
    case cudaDevAttrWarpSize:
      *value = kWarpSize;
      break;
    default:  // torch asks for other attributes only to size a launch, which is never run.
      *value = kThreadsPerBlock;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, "cudasim");
  p.uuid.bytes[0] = char(device + 1);
  p.major = kComputeCapability;
  p.multiProcessorCount = kMultiprocessors;
  p.warpSize = kWarpSize;
  p.totalGlobalMem = memory_of_a_device();
  p.unifiedAddressing = 1;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kThreadsPerBlock;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.l2CacheSize = 40 * kMiB;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 160 << 10;
  return cudaSuccess;
}

}  // extern "C"
