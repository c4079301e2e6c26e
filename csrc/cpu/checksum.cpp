#include "cpu/checksum.h"

#include "cpu/isa.h"
#include "cpu/walk.h"

namespace pystate::cpu {

void checksums(const ScanPlan* plans, Checksum* records, size_t count, int threads) {
  walk::reduce(PYSTATE_FOR_ACTIVE_ISA(checksum_run), plans, records, count, threads);
}

}  // namespace pystate::cpu
