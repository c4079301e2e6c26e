// Streams and events as vector clocks, the race detector that reads them, and graphs.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "machine.h"

struct CUevent_st {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

namespace sim {
namespace {

constexpr long kMostRacesPrinted = 20;

struct Write {
  const char* end;
  const CUstream_st* stream;
  long time;
};

auto& created_streams = *new std::vector<CUstream_st*>;
auto& last_writes = *new std::map<const char*, Write>;  // by their first byte
auto& host = *new Clock;
// A graph's work runs on the stream that launches it, whichever stream captured it.
thread_local CUstream_st* launching = nullptr;

CUstream_st* default_stream(int device) {
  static CUstream_st* const streams =
      new CUstream_st[kMostDevices]{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  return streams + device;
}

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, time] : from) into[stream] = std::max(into[stream], time);
}

// A clock that holds this stream is never reached. Merging passes that on to all that waits.
const CUstream_st kNever;

cudaError_t wait_for(const Clock& clock, std::unique_lock<std::recursive_mutex>& lock) {
  if (clock.contains(&kNever)) {
    for (lock.unlock();;) pause();
  }
  if (has_asserted()) return fail(cudaErrorAssert);
  count(kSyncs);
  reach(clock);
  return cudaSuccess;
}

}  // namespace

CUstream_st* resolve(Stream stream) {
  if (launching) return launching;
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  if (!is_default) return static_cast<CUstream_st*>(stream);
  create_context();
  return default_stream(current_device());
}

void report_race(const char* who, const char* what) {
  if (count(kRaces) <= kMostRacesPrinted) std::fprintf(stderr, "cudasim: RACE: %s %s\n", who, what);
  if (setting("CUDASIM_TRAP", 0)) std::abort();
}

void stall(Stream stream) {
  const auto lock = lock_machine();
  resolve(stream)->clock[&kNever] = 1;
}

void reach(const Clock& clock) {
  merge(host, clock);
  land_transfers(host);
}

void touch(Stream stream, const void* address, size_t bytes, Access access, const char* who) {
  const auto lock = lock_machine();
  if (bytes == 0) return;
  CUstream_st* const own =
      stream || launching ? resolve(stream) : default_stream(device_of(address));
  const char* const begin = static_cast<const char*>(address);
  const char* const end = begin + bytes;
  auto first = last_writes.upper_bound(begin);
  if (first != last_writes.begin() && std::prev(first)->second.end > begin) --first;
  const auto last = last_writes.lower_bound(end);
  if (access == Access::Write) {
    last_writes.erase(first, last);
    last_writes[begin] = {end, own, own->tick()};
    return;
  }
  const auto is_unordered = [&](const auto& entry) {
    const Write& write = entry.second;
    return write.time > own->clock[write.stream] && write.time > host[write.stream];
  };
  if (std::any_of(first, last, is_unordered)) {
    report_race(who, "reads what another stream wrote, without waiting for it");
  }
}

bool is_capturing(Stream stream) { return resolve(stream)->graph; }
void capture(Stream stream, Work work) { resolve(stream)->graph->work.push_back(std::move(work)); }

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  const auto lock = lock_machine();
  create_context();
  created_streams.push_back(*stream = new CUstream_st{current_device(), priority});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

// Clocks go on naming the stream.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = lock_machine();
  if (is_capturing(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  return wait_for(resolve(stream)->clock, lock);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lock_machine();
  if (has_asserted()) return fail(cudaErrorAssert);
  if (resolve(stream)->clock.contains(&kNever)) return cudaErrorNotReady;
  reach(resolve(stream)->clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  auto lock = lock_machine();
  create_context();
  Clock all = resolve(nullptr)->clock;
  for (const CUstream_st* stream : created_streams) {
    if (stream->device != current_device()) continue;
    if (stream->graph) return fail(cudaErrorStreamCaptureUnsupported);
    merge(all, stream->clock);
  }
  return wait_for(all, lock);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_machine();
  *event = {resolve(stream)->clock, std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto lock = lock_machine();
  merge(resolve(stream)->clock, event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_machine();
  if (event->clock.contains(&kNever)) return cudaErrorNotReady;
  reach(event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = lock_machine();
  return wait_for(event->clock, lock);
}

// All work is done when it is queued, so this is the host's time.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  resolve(stream)->graph = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = resolve(stream)->graph;
  resolve(stream)->graph = nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = uintptr_t(resolve(stream)->graph);
  if (graph) *graph = resolve(stream)->graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

// A graph serves as its own executable, so neither is ever destroyed.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  launching = resolve(stream);
  for (const Work& work : reinterpret_cast<cudaGraph_t>(executable)->work) work();
  launching = nullptr;
  return cudaSuccess;
}

}  // extern "C"
