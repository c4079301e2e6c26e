#pragma once

#include "core/sketch.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues work that fills `count` partial results, in device memory, for the caller to merge.
void sketch(const SketchJob& job, Sketch* partials, unsigned count, Stream stream);

}  // namespace pystate::cuda
