#pragma once

#include "core/difference.h"

namespace pystate::cpu {

// The result does not depend on the number of threads.
Difference difference(const DifferenceJob& job, int threads);

// Returns the difference over the elements [begin, end). Each instruction set has its own version.
using DifferenceRun = Difference(const DifferenceJob& job, int64_t begin, int64_t end);
namespace baseline {
DifferenceRun difference_run;
}
namespace avx2 {
DifferenceRun difference_run;
}
namespace avx512 {
DifferenceRun difference_run;
}

}  // namespace pystate::cpu
