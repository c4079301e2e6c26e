#pragma once

#include "core/difference.h"
#include "cuda/runtime.h"

namespace pystate::cuda {

// Queues work that fills `count` partial results, in device memory, for the caller to merge.
void difference(const DifferenceJob& job, Difference* partials, unsigned count, Stream stream);

}  // namespace pystate::cuda
