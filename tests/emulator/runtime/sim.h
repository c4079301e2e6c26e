#pragma once

#include <cstddef>
#include <functional>

// What the stand-in runtime offers to the aten kernels, to the stand-in NCCL and to the host shim.
// Work runs at once. Only what the host and other streams may *see* of it is delayed.
#pragma GCC visibility push(default)
namespace sim {

using Stream = void*;  // a cudaStream_t
using Work = std::function<void()>;

int current_device();

// Returns -1 for host memory.
int device_of(const void* address);

// A device address faults on the host. This returns a second mapping of the same bytes, which does
// not.
char* visible(const void* device_address);

// In a dry run torch's own CUDA code runs, but its launches and copies move no data.
extern thread_local bool is_dry_run;

enum class Access { Read, Write };

// Notes that work on `stream` touches these bytes, and reports a read that no wait has ordered
// after another stream's write. A null stream is the default stream of the bytes' device.
void touch(Stream stream, const void* address, size_t bytes, Access access, const char* who);

void count_operation();

bool is_capturing(Stream stream);
void capture(Stream stream, Work work);

// Runs a kernel that was built for the host, with only the current device's memory accessible.
// Returns false if a GPU would refuse the launch.
bool launch(Stream stream, const void* argument, size_t bytes, Work kernel);

}  // namespace sim
#pragma GCC visibility pop
