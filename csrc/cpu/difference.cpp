#include "cpu/difference.h"

#include "cpu/blocks.h"
#include "cpu/isa.h"

namespace pystate::cpu {

Difference difference(const DifferenceJob& job, int threads) {
  return reduce_in_blocks(PYSTATE_FOR_ACTIVE_ISA(difference_run), job, threads);
}

}  // namespace pystate::cpu
