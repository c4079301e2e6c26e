#pragma once

#include "core/moments.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues a kernel that writes `count` partial results to device memory. The caller merges them,
// because merging in the kernel would need atomics, whose order changes the sums from run to run.
void stats(const StatsJob& job, Moments* partials, unsigned count, Stream stream);

}  // namespace pystate::cuda
