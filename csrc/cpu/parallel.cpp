#include "cpu/parallel.h"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#endif

namespace pystate::cpu {

#ifdef _OPENMP

namespace {

// A forked child inherits libgomp's pool but not its threads, and would wait for them forever. So
// the child runs all work on the calling thread.
bool forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void parallel_shares(int64_t total, int threads,
                     const std::function<void(int64_t, int64_t)>& work) {
  if (threads <= 1 || forked) return work(0, total);
#pragma omp parallel num_threads(threads)
  {
    const int64_t share = total / omp_get_num_threads() + (total % omp_get_num_threads() != 0);
    const int64_t begin = share * omp_get_thread_num();
    if (begin < total) work(begin, std::min(total, begin + share));
  }
}

bool has_openmp() { return true; }

#else

void parallel_shares(int64_t total, int, const std::function<void(int64_t, int64_t)>& work) {
  work(0, total);
}

bool has_openmp() { return false; }

#endif

}  // namespace pystate::cpu
