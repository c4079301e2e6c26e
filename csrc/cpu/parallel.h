#pragma once

#include <cstdint>
#include <functional>

namespace pystate::cpu {

// Splits [0, total) evenly among the threads, and calls `work(begin, end)` on each share. `work`
// must not throw. Pass torch's thread count or 1: we share libgomp's pool with torch, and libgomp
// stops and restarts its threads whenever a parallel region asks for a different number.
void parallel_shares(int64_t total, int threads, const std::function<void(int64_t, int64_t)>& work);

bool has_openmp();

}  // namespace pystate::cpu
