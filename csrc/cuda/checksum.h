#pragma once

#include "core/checksum.h"
#include "core/scan_plan.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues work that adds the elements of plans[i] to records[i], which is device memory. It neither
// waits nor allocates.
void checksums(const ScanPlan* plans, Checksum* records, size_t count, Stream stream);

}  // namespace pystate::cuda
