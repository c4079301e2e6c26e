#pragma once

#include "core/norm.h"
#include "core/scan_plan.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues work that merges the elements of plans[i], which are floats of 16 to 64 bits, into
// records[i], which is device memory. It neither waits nor allocates.
void norms(const ScanPlan* plans, Norm* records, size_t count, Stream stream);

}  // namespace pystate::cuda
