#include <type_traits>

#include "cuda/scan.h"
#include "cuda/walk.cuh"

namespace pystate::cuda {
namespace {

using namespace reduction;

// Accumulates one thread's share of a scan. Keys use 32-bit registers unless the dtype has 64 bits.
template <class F>
struct Accumulator {
  using Bits = typename F::Bits;
  using Key = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  static constexpr int kLanes = kVectorBytes / sizeof(Bits);

  Key min_key = ~Key{0};
  // The minimum of key - 1. Subtracting 1 wraps zero to the top, so this finds the smallest
  // non-zero key.
  Key min_below = ~Key{0};
  Census<F, Key, uint64_t> census;

  static __device__ __forceinline__ Key lane(const uint4& vector, int i) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    if constexpr (sizeof(Bits) == 8) {
      return words[2 * i] | uint64_t{words[2 * i + 1]} << 32;
    } else {
      constexpr int kPerWord = 4 / sizeof(Bits);
      return Bits(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Bits)));
    }
  }

  __device__ __forceinline__ void add_to_minima(Key key) {
    min_key = lower(min_key, key);
    min_below = lower(min_below, Key(key - 1));
  }

  __device__ __forceinline__ void add(Bits bits) {
    add_to_minima(F::key(Key{bits}));
    census.add(bits);
  }

  __device__ __forceinline__ void add(const uint4& vector) {
    Key high = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Key key = F::key(lane(vector, i));
      add_to_minima(key);
      high = higher(high, key);
    }
    if constexpr (F::kFloat) {
      if (high > F::kMaxFinite) return take_census(vector);
    }
    census.max_finite = higher(census.max_finite, high);
  }

  // This path is rare, so its outer loop is not unrolled. Unrolling would keep every lane in a
  // register, and cause spills.
  __device__ __forceinline__ void take_census(uint4 vector) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kLanes / 2; ++i) census.add(lane(vector, i));
      vector = {vector.z, vector.w, 0, 0};
    }
  }

  __device__ __forceinline__ Tally tally() const {
    Tally tally{census.max_finite, 0, min_key == 0, census.nonfinite, census.posinf, census.neginf};
    add_nonzero(tally, Key(min_below + 1));
    return tally;
  }
};

__device__ __forceinline__ Tally merge_warp(Tally tally) {
  tally.has_zero = __any_sync(kWholeWarp, tally.has_zero != 0) != 0;
  const bool has_counts = __any_sync(kWholeWarp, tally.nonfinite != 0);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    Tally other{across(tally.max_finite, distance),
                across(tally.negated_min_nonzero, distance),
                0,
                0,
                0,
                0};
    if (has_counts) {
      other.nonfinite = across(tally.nonfinite, distance);
      other.posinf = across(tally.posinf, distance);
      other.neginf = across(tally.neginf, distance);
    }
    merge(tally, other);
  }
  return tally;
}

__device__ __forceinline__ void merge_atomically(Tally& into, const Tally& from) {
  const auto word = [](uint64_t& field) { return reinterpret_cast<Word*>(&field); };
  atomicMax(word(into.max_finite), Word{from.max_finite});
  atomicMax(word(into.negated_min_nonzero), Word{from.negated_min_nonzero});
  if (from.has_zero) atomicMax(word(into.has_zero), Word{1});
  if (from.nonfinite) {
    atomicAdd(word(into.nonfinite), Word{from.nonfinite});
    atomicAdd(word(into.posinf), Word{from.posinf});
    atomicAdd(word(into.neginf), Word{from.neginf});
  }
}

__global__ void __launch_bounds__(kThreads, reduction::kBlocksInFlight)
    scan_kernel(const __grid_constant__ Batch<Tally> batch) {
  const int index = task_of_this_block(batch.tasks, batch.task_count);
  const Tally own = visit_format(batch.tasks[index].dtype, [&](auto format) {
    using F = decltype(format);
    Accumulator<F> seen;
    walk<typename F::Bits>(batch, index, seen);
    return seen.tally();
  });
  const Tally tally = merge_block(merge_warp(own));
  if (threadIdx.x == 0) merge_atomically(batch.records[index], tally);
}

}  // namespace

void scan(const ScanPlan* plans, Tally* tallies, size_t count, Stream stream) {
  reduce(scan_kernel, plans, tallies, count, stream);
}

}  // namespace pystate::cuda
