#include "cpu/stats.h"

#include <algorithm>
#include <vector>

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace pystate::cpu {
namespace {

// Summing in blocks also keeps the rounding error from growing with the length.
constexpr int64_t kBlockElements = 16 * 1024;

}  // namespace

Moments stats(const StatsJob& job, int threads) {
  StatsRun* const stats_run = PYSTATE_FOR_ACTIVE_ISA(stats_run);
  std::vector<Moments> blocks((job.count + kBlockElements - 1) / kBlockElements);
  parallel_shares(blocks.size(), blocks.size() > 1 ? threads : 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      blocks[i] = stats_run(job, i * kBlockElements, std::min(job.count, (i + 1) * kBlockElements));
    }
  });
  Moments total;
  for (const Moments& block : blocks) merge(total, block);
  return total;
}

}  // namespace pystate::cpu
