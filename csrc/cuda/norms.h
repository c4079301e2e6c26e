#pragma once

#include "core/norm.h"
#include "core/scan_plan.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues kernels that merge the elements of plans[i] into records[i], which is in device memory.
// The elements must be floats of 16 to 64 bits. The call neither synchronises nor allocates.
void norms(const ScanPlan* plans, Norm* records, size_t count, Stream stream);

}  // namespace pystate::cuda
