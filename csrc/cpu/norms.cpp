#include "cpu/norms.h"

#include "cpu/isa.h"
#include "cpu/walk.h"

namespace pystate::cpu {

void norms(const ScanPlan* plans, Norm* records, size_t count, int threads) {
  walk::reduce(PYSTATE_FOR_ACTIVE_ISA(norm_run), plans, records, count, threads);
}

}  // namespace pystate::cpu
