#include "cpu/sketch.h"

#include "cpu/blocks.h"
#include "cpu/isa.h"

namespace pystate::cpu {

Sketch sketch(const SketchJob& job, int threads) {
  return reduce_in_blocks(PYSTATE_FOR_ACTIVE_ISA(sketch_run), job, threads);
}

}  // namespace pystate::cpu
