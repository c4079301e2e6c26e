#pragma once

#include "core/sketch.h"

namespace pystate::cpu {

// The result does not depend on the number of threads.
Sketch sketch(const SketchJob& job, int threads);

// Returns the sketch of the elements [begin, end). Each instruction set has its own version.
using SketchRun = Sketch(const SketchJob& job, int64_t begin, int64_t end);
namespace baseline {
SketchRun sketch_run;
}
namespace avx2 {
SketchRun sketch_run;
}
namespace avx512 {
SketchRun sketch_run;
}

}  // namespace pystate::cpu
