#pragma once

#include "core/checksum.h"
#include "core/scan_plan.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues kernels that add the elements of plans[i] to records[i], which is in device memory. The
// call neither synchronises nor allocates.
void checksums(const ScanPlan* plans, Checksum* records, size_t count, Stream stream);

}  // namespace pystate::cuda
