#include "cpu/stats.h"

#include "cpu/blocks.h"
#include "cpu/isa.h"

namespace pystate::cpu {

Moments stats(const StatsJob& job, int threads) {
  return reduce_in_blocks(PYSTATE_FOR_ACTIVE_ISA(stats_run), job, threads);
}

}  // namespace pystate::cpu
