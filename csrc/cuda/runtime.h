#pragma once

// The interface to the CUDA back end, which callers can use without any CUDA header. Every function
// works on the current device, and throws std::runtime_error when a CUDA call fails.
namespace pystate::cuda {

using Stream = void*;  // a cudaStream_t

int current_device();
int multiprocessor_count();
bool is_capturing(Stream stream);

// Returns the version of the linked CUDA runtime, as 1000 * major + 10 * minor. It needs no driver.
int runtime_version();

}  // namespace pystate::cuda
