#pragma once

#include "core/norm.h"
#include "core/scan_plan.h"

namespace pystate::cpu {

// Merges the elements of plans[i], which are floats of 16 to 64 bits, into records[i].
void norms(const ScanPlan* plans, Norm* records, size_t count, int threads);

// Adds `count` contiguous elements to `norm`. Each instruction set has its own version.
using NormRun = void(DType dtype, const std::byte* data, int64_t count, Norm& norm);
namespace baseline {
NormRun norm_run;
}
namespace avx2 {
NormRun norm_run;
}
namespace avx512 {
NormRun norm_run;
}

}  // namespace pystate::cpu
