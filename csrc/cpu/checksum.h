#pragma once

#include "core/checksum.h"
#include "core/scan_plan.h"

namespace pystate::cpu {

// Adds the elements of plans[i] to records[i].
void checksums(const ScanPlan* plans, Checksum* records, size_t count, int threads);

// Adds `count` contiguous elements to `checksum`. Each instruction set has its own version.
using ChecksumRun = void(DType dtype, const std::byte* data, int64_t count, Checksum& checksum);
namespace baseline {
ChecksumRun checksum_run;
}
namespace avx2 {
ChecksumRun checksum_run;
}
namespace avx512 {
ChecksumRun checksum_run;
}

}  // namespace pystate::cpu
