#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/parallel.h"

namespace pystate::cpu {

// Summing in blocks keeps the rounding error from growing with the length.
constexpr int64_t kBlockElements = 16 * 1024;

// Merges `run(job, begin, end)` of each block in order, so the threads do not change the result.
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
