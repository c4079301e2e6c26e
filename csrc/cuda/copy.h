#pragma once

#include "core/copy_plan.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues the copy. The arrays must be in device memory. The call neither synchronises nor
// allocates.
void copy(const CopyJob& job, Stream stream);

}  // namespace pystate::cuda
