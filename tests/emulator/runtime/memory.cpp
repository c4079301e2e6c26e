// Device memory is one file that is mapped twice: guarded for the program, open for the emulator.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

constexpr size_t kSpan = size_t(32) << 30;  // the address space of one device
constexpr size_t kPage = 4096;
// New memory reads as NaN or -1. Filling all of a large block would commit its pages.
constexpr size_t kMostPoisoned = 32 * kMiB;

using Blocks = std::map<const char*, size_t>;

char* guarded = nullptr;
char* open_mapping = nullptr;
size_t used[kMostDevices];
auto& blocks = *new Blocks;
auto& pinned = *new Blocks;

void map_devices() {
  const size_t bytes = kSpan * kMostDevices;
  const int file = memfd_create("cudasim", MFD_CLOEXEC);
  const auto map = [&](int protection) {
    void* mapping = mmap(nullptr, bytes, protection, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED) {
      std::perror("cudasim: mapping device memory");
      std::abort();
    }
    return static_cast<char*>(mapping);
  };
  if (ftruncate(file, bytes)) std::perror("cudasim: sizing device memory");
  open_mapping = map(PROT_READ | PROT_WRITE);
  guarded = map(PROT_NONE);
  close(file);
}

// Returns the lowest free range of the current device, or null.
char* first_fit(size_t bytes) {
  char* const begin = guarded + current_device() * kSpan;
  const char* at = begin;
  for (auto it = blocks.lower_bound(at); it != blocks.end() && it->first < at + bytes; ++it) {
    at = it->first + it->second;
  }
  return at + bytes <= begin + kSpan ? begin + (at - begin) : nullptr;
}

}  // namespace

char* visible(const void* address) {
  return address ? open_mapping + (static_cast<const char*>(address) - guarded) : nullptr;
}

int device_of(const void* address) {
  const size_t offset = uintptr_t(address) - uintptr_t(guarded);
  return guarded && offset < kSpan * kMostDevices ? int(offset / kSpan) : -1;
}

bool is_pinned(const void* address) {
  auto block = pinned.upper_bound(static_cast<const char*>(address));
  if (block == pinned.begin()) return false;
  --block;
  return address < block->first + block->second;
}

void with_memory_accessible(int device, const Work& kernel) {
  const auto lock = lock_machine();
  char* const memory = guarded + device * kSpan;
  mprotect(memory, kSpan, PROT_READ | PROT_WRITE);
  kernel();
  // Without this, each later mprotect would walk every page that was ever touched.
  madvise(memory, kSpan, MADV_DONTNEED);
  mprotect(memory, kSpan, PROT_NONE);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaMalloc(void** result, size_t bytes) {
  const auto lock = lock_machine();
  if (!guarded) map_devices();
  create_context();
  *result = nullptr;
  if (bytes == 0) return cudaSuccess;
  bytes = (bytes + kPage - 1) / kPage * kPage;
  size_t& taken = used[current_device()];
  char* const block = taken + bytes <= memory_of_a_device() ? first_fit(bytes) : nullptr;
  if (!block) return fail(cudaErrorMemoryAllocation);
  blocks[block] = bytes;
  taken += bytes;
  std::memset(visible(block), 0xff, std::min(bytes, kMostPoisoned));
  *result = block;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const auto lock = lock_machine();
  create_context();
  if (!address) return cudaSuccess;
  const auto block = blocks.extract(static_cast<char*>(address));
  if (!block) return fail(cudaErrorInvalidValue);
  used[device_of(address)] -= block.mapped();
  madvise(visible(address), block.mapped(), MADV_REMOVE);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = lock_machine();
  *total = memory_of_a_device();
  *free = *total - used[current_device()];
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  const auto lock = lock_machine();
  create_context();
  pinned[static_cast<char*>(address)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  const auto lock = lock_machine();
  pinned.erase(static_cast<char*>(address));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** result, size_t bytes, unsigned) {
  if (posix_memalign(result, kPage, bytes)) return fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*result, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  cudaDeviceSynchronize();
  cudaHostUnregister(address);
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const auto lock = lock_machine();
  const int device = device_of(address);
  *attributes = {};
  attributes->device = std::max(device, 0);
  attributes->devicePointer = const_cast<void*>(address);
  attributes->type = device >= 0          ? cudaMemoryTypeDevice
                     : is_pinned(address) ? cudaMemoryTypeHost
                                          : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

}  // extern "C"
