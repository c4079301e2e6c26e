#pragma once

#include "core/sketch.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues a kernel that writes `count` partial results to device memory. The caller merges them.
void sketch(const SketchJob& job, Sketch* partials, unsigned count, Stream stream);

}  // namespace pystate::cuda
