#pragma once

#include "core/difference.h"

namespace pystate::cpu {

// The result does not depend on the number of threads.
Difference difference(const DifferenceJob& job, int threads);

// Of the elements [begin, end), with each instruction set.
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
