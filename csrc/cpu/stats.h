#pragma once

#include "core/moments.h"

namespace pystate::cpu {

// The result does not depend on the number of threads.
Moments stats(const StatsJob& job, int threads);

// Returns the moments of the elements [begin, end). Each instruction set has its own version.
using StatsRun = Moments(const StatsJob& job, int64_t begin, int64_t end);
namespace baseline {
StatsRun stats_run;
}
namespace avx2 {
StatsRun stats_run;
}
namespace avx512 {
StatsRun stats_run;
}

}  // namespace pystate::cpu
