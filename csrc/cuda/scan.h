#pragma once

#include "core/scan_plan.h"
#include "core/tally.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues kernels that merge the elements of plans[i] into tallies[i], which is in device memory.
// The call neither synchronises nor allocates.
void scan(const ScanPlan* plans, Tally* tallies, size_t count, Stream stream);

}  // namespace pystate::cuda
