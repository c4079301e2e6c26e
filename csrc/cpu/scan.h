#pragma once

#include "core/scan_plan.h"
#include "core/tally.h"

namespace pystate::cpu {

// Returns whether these scans are long enough to justify waking other threads.
bool worth_threads(const ScanPlan* plans, size_t count);

// Merges the elements of plans[i] into tallies[i].
void scan(const ScanPlan* plans, Tally* tallies, size_t count, int threads);

}  // namespace pystate::cpu
