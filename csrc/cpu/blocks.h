#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/parallel.h"

namespace pystate::cpu {

// Summing in blocks keeps the rounding error from growing with the length.
constexpr int64_t kBlockElements = 16 * 1024;

// Calls `run(job, begin, end)` on each block, then merges the results in block order, so the total
// does not depend on the number of threads.
template <class Result, class Job>
Result reduce_in_blocks(Result (*run)(const Job&, int64_t, int64_t), const Job& job, int threads) {
  std::vector<Result> blocks((job.count + kBlockElements - 1) / kBlockElements);
  parallel_shares(blocks.size(), blocks.size() > 1 ? threads : 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      blocks[i] = run(job, i * kBlockElements, std::min(job.count, (i + 1) * kBlockElements));
    }
  });
  Result total;
  for (const Result& block : blocks) merge(total, block);
  return total;
}

}  // namespace pystate::cpu
