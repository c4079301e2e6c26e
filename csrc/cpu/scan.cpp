#include "cpu/scan.h"

#include "cpu/isa.h"
#include "cpu/scan_simd.h"
#include "cpu/walk.h"

namespace pystate::cpu {

bool worth_threads(const ScanPlan* plans, size_t count) {
  return walk::cost_of(plans, count) >= walk::kCostOfWakingThreads;
}

void scan(const ScanPlan* plans, Tally* tallies, size_t count, int threads) {
  walk::reduce(PYSTATE_FOR_ACTIVE_ISA(scan_run), plans, tallies, count, threads);
}

}  // namespace pystate::cpu
