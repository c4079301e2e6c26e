// Copies and fills. A download to pinned memory reads as NaN or -1 until the host has waited for
// it.
#include <algorithm>
#include <cstring>
#include <list>

#include "machine.h"

namespace sim {
namespace {

// A copy between pinned memory and a device, which the host has not yet waited for.
struct Transfer {
  const CUstream_st* stream;
  long time;
  char* host;
  std::vector<char> bytes;
  bool is_download;
};

auto& transfers = *new std::list<Transfer>;

void download(CUstream_st* stream, char* host, const char* source, size_t bytes) {
  if (is_pinned(host)) {
    transfers.push_back({stream, stream->tick(), host, {source, source + bytes}, true});
    std::memset(host, 0xff, bytes);
  } else {  // A copy to pageable memory blocks.
    reach(stream->clock);
    std::memcpy(host, source, bytes);
  }
}

void upload(CUstream_st* stream, char* target, char* host, size_t bytes) {
  std::memcpy(target, host, bytes);
  if (!is_pinned(host)) return;
  // The stream does see the downloads that it has waited for, although the host does not yet.
  bool follows_download = false;
  for (const Transfer& earlier : transfers) {
    const char* const begin = std::max(earlier.host, host);
    const char* const end = std::min(earlier.host + earlier.bytes.size(), host + bytes);
    if (!earlier.is_download || begin >= end) continue;
    follows_download = true;
    if (earlier.time <= stream->clock[earlier.stream]) {
      std::memcpy(target + (begin - host), &earlier.bytes[begin - earlier.host], end - begin);
    }
  }
  if (!follows_download) {
    transfers.push_back({stream, stream->tick(), host, {host, host + bytes}, false});
  }
}

cudaError_t copy(void* to, const void* from, size_t bytes, Stream handle) {
  const auto lock = lock_machine();
  CUstream_st* const stream = resolve(handle);
  const bool to_device = device_of(to) >= 0, from_device = device_of(from) >= 0;
  char* const target = to_device ? visible(to) : static_cast<char*>(to);
  char* const source = from_device ? visible(from) : static_cast<char*>(const_cast<void*>(from));
  if (to_device != from_device) count(to_device ? kBytesToDevice : kBytesToHost, bytes);
  if (is_dry_run) {
    // torch's code reads back a count, such as that of `nonzero`. Zero keeps it within bounds.
    if (!to_device) std::memset(target, 0, bytes);
    return cudaSuccess;
  }
  if (stream->graph) {
    capture(stream, [=] { std::memmove(target, source, bytes); });
    return cudaSuccess;
  }
  if (from_device) touch(stream, from, bytes, Access::Read, "a copy");
  if (to_device) touch(stream, to, bytes, Access::Write, "a copy");
  if (to_device == from_device) {
    std::memmove(target, source, bytes);
  } else if (to_device) {
    upload(stream, target, source, bytes);
  } else {
    download(stream, target, source, bytes);
  }
  return cudaSuccess;
}

}  // namespace

void land_transfers(Clock& host) {
  transfers.remove_if([&](const Transfer& transfer) {
    if (transfer.time > host[transfer.stream]) return false;
    if (transfer.is_download) {
      std::ranges::copy(transfer.bytes, transfer.host);
    } else if (!std::equal(transfer.bytes.begin(), transfer.bytes.end(), transfer.host)) {
      report_race("the host", "changed pinned memory that was being uploaded");
    }
    return true;
  });
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  copy(to, from, bytes, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind, cudaStream_t stream) {
  for (size_t row = 0; row < rows; ++row) {
    copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch,
         width, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  if (is_dry_run) return cudaSuccess;
  const auto fill = [=] { std::memset(visible(address), value, bytes); };
  if (is_capturing(stream)) {
    capture(stream, fill);
  } else {
    touch(stream, address, bytes, Access::Write, "a memset");
    fill();
  }
  return cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

}  // extern "C"
