#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <vector>

#include "sim.h"

// What the files of the stand-in runtime share. Its state is never destroyed, because torch calls
// the runtime from its own destructors when the process ends.

// A vector clock: how far each stream is known to have got.
using Clock = std::map<const CUstream_st*, long>;

struct CUgraph_st {
  std::vector<sim::Work> work;
};

struct CUstream_st {
  int device = 0;
  int priority = 0;
  Clock clock = {};
  CUgraph_st* graph = nullptr;  // the capture that is under way

  long tick() { return ++clock[this]; }
};

namespace sim {

constexpr int kMostDevices = 8;
constexpr size_t kMiB = 1 << 20;

// devices.cpp

// cudasim.py reads the counters in this order.
enum Counter { kSyncs, kOps, kLaunches, kBytesToHost, kBytesToDevice, kRaces, kCounters };

[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_machine();
long setting(const char* name, long usual);
size_t memory_of_a_device();
long count(Counter counter, long amount = 1);
cudaError_t fail(cudaError_t error);
void create_context();
// After a device-side assert, every wait and every launch fails.
bool has_asserted();

// memory.cpp

bool is_pinned(const void* address);
void with_memory_accessible(int device, const Work& kernel);

// streams.cpp

CUstream_st* resolve(Stream stream);
void report_race(const char* who, const char* what);
// Nothing that is queued on the stream from now on will ever run.
void stall(Stream stream);
// The host learns that the streams have reached `clock`.
void reach(const Clock& clock);

// copies.cpp

// Completes the copies to and from pinned memory that `host` covers.
void land_transfers(Clock& host);

}  // namespace sim
