#pragma once

#include "core/difference.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues a kernel that writes `count` partial results to device memory. The caller merges them.
void difference(const DifferenceJob& job, Difference* partials, unsigned count, Stream stream);

}  // namespace pystate::cuda
