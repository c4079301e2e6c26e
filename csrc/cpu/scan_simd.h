#pragma once

#include <cstddef>

#include "core/tally.h"

namespace pystate::cpu {

// Adds `count` contiguous elements to `tally`. `data` may have any alignment. Each instruction set
// has its own version.
using ScanRun = void(DType dtype, const std::byte* data, int64_t count, Tally& tally);

namespace baseline {
ScanRun scan_run;
}
namespace avx2 {
ScanRun scan_run;
}
namespace avx512 {
ScanRun scan_run;
}

}  // namespace pystate::cpu
