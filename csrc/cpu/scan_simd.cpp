// This file is compiled once for each instruction set, with PYSTATE_ISA and PYSTATE_VECTOR_BYTES
// set. It must not use standard library templates: the linker could pick this file's instantiation
// for every caller, even on a CPU that lacks the instruction set.
#include "cpu/scan_simd.h"

#include <cstring>

namespace pystate::cpu::PYSTATE_ISA {
namespace {

constexpr int64_t kVectorBytes = PYSTATE_VECTOR_BYTES;
constexpr int64_t kCacheLine = 64;
// A block is small enough to stay in the L1 cache, in case it needs a second pass.
constexpr int64_t kBlockBytes = 16 * 1024;
// The hardware prefetches only a limited distance ahead of each stream of reads, and stops at page
// boundaries. So a long array is read as four streams at once, which is faster than one stream with
// software prefetching.
constexpr int kStreams = 4;

// A block is `count` byte ranges of equal length, which start `gap` bytes apart. The first range is
// [at, end), and `count` is 1 or kStreams.
struct Block {
  const std::byte *at, *end;
  int count;
  int64_t gap;
};

template <class T, int Bytes = kVectorBytes>
struct Simd {
  typedef T Vector __attribute__((vector_size(Bytes)));
};

template <class V>
PYSTATE_INLINE V load(const std::byte* at) {
  V value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Returns the distance in bytes to the next multiple of `alignment`, rounded down to whole
// elements.
template <class Bits>
PYSTATE_INLINE int64_t to_boundary(const std::byte* at, uint64_t alignment) {
  return -reinterpret_cast<uintptr_t>(at) % alignment / sizeof(Bits) * sizeof(Bits);
}

// Reduces a vector to one value by repeatedly combining its two halves.
template <class T, int Bytes = kVectorBytes, class Combine>
PYSTATE_INLINE T fold(typename Simd<T, Bytes>::Vector lanes, Combine combine) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return combine(T(lanes[0]), T(lanes[1]));
  } else {
    typename Simd<T, Bytes / 2>::Vector halves[2];
    std::memcpy(halves, &lanes, Bytes);
    return fold<T, Bytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto kLower = [](auto a, auto b) { return lower(a, b); };
constexpr auto kHigher = [](auto a, auto b) { return higher(a, b); };

template <class Bits>
struct Extremes {
  Bits low, high;
};

// Returns the smallest and largest key in a block, which must be at least one vector long. With
// SkipZeros, `low` is the smallest non-zero key, or 0 if there is none.
template <class F, bool SkipZeros>
Extremes<typename F::Bits> extremes(const Block& block) {
  using Bits = typename F::Bits;
  using V = typename Simd<Bits>::Vector;
  // Subtracting 1 wraps zero to the top, so the same min finds the smallest non-zero key.
  constexpr Bits kShift = SkipZeros;
  const auto key_at = [](const std::byte* p) { return F::key(load<V>(p)); };
  const std::byte *at = block.at, *const end = block.end;

  // Reading an element twice does not change the extremes. So two overlapping loads cover the
  // unaligned ends of a single range, and the loop gets aligned addresses. In a block of several
  // ranges, each range is a whole number of vectors.
  const V first = key_at(at), last = key_at(end - kVectorBytes);
  V low = lower(first - kShift, last - kShift), high = higher(first, last);
  const bool single = block.count == 1;
  if (single) at += to_boundary<Bits>(at, kVectorBytes);

  const int64_t gap = single ? kVectorBytes : block.gap;
  const int64_t step = single ? kStreams * kVectorBytes : kVectorBytes;
  for (; end - at >= step; at += step) {
    const V a = key_at(at), b = key_at(at + gap);
    const V c = key_at(at + 2 * gap), d = key_at(at + 3 * gap);
    low = lower(low, lower(lower(a - kShift, b - kShift), lower(c - kShift, d - kShift)));
    high = higher(high, higher(higher(a, b), higher(c, d)));
  }
  for (; end - at >= kVectorBytes; at += kVectorBytes) {
    const V key = key_at(at);
    low = lower(low, key - kShift);
    high = higher(high, key);
  }
  return {Bits(fold<Bits>(low, kLower) + kShift), fold<Bits>(high, kHigher)};
}

template <class F>
void add_elements(const std::byte* at, const std::byte* end, Tally& tally) {
  using Bits = typename F::Bits;
  // A local copy can stay in registers, whereas a byte pointer might alias `tally`.
  Tally local = tally;
  for (; at < end; at += sizeof(Bits)) add_element<F>(local, load<Bits>(at));
  tally = local;
}

template <class Bits>
PYSTATE_INLINE uint64_t sum_of(typename Simd<Bits>::Vector lanes) {
  uint32_t sum = 0;
  for (size_t i = 0; i < kVectorBytes / sizeof(Bits); ++i) sum += uint32_t(lanes[i]);
  return sum;
}

template <class F>
void take_census(const std::byte* at, const std::byte* end, Tally& tally) {
  using Bits = typename F::Bits;
  using V = typename Simd<Bits>::Vector;
  // A census takes at most this many vectors, so that the counter in each lane cannot overflow.
  constexpr int64_t kMostVectors = sizeof(Bits) == 1 ? 255 : kBlockBytes;
  while (end - at >= kVectorBytes) {
    Census<F, V> census;
    for (int64_t n = lower(kMostVectors, (end - at) / kVectorBytes); n > 0; --n) {
      census.add(load<V>(at));
      at += kVectorBytes;
    }
    merge(tally, Tally{fold<Bits>(census.max_finite, kHigher), 0, 0, sum_of<Bits>(census.nonfinite),
                       sum_of<Bits>(census.posinf), sum_of<Bits>(census.neginf)});
  }
  add_elements<F>(at, end, tally);
}

// Takes the census of a block that holds no inf, with half the operations of take_census. Returns
// false, and leaves `tally` unchanged, if the block does hold an inf.
template <class F>
bool count_nans(const Block& block, Tally& tally) {
  using Bits = typename F::Bits;
  using V = typename Simd<Bits>::Vector;
  // Subtracting the key of inf maps inf to 0, and wraps the finite keys into the top half of the
  // range, in their original order.
  V low = ~V{}, high{}, finite{};
  for (int i = 0; i < block.count; ++i) {
#pragma GCC unroll 2
    for (const std::byte* at = block.at; at < block.end; at += kVectorBytes) {
      const V above_inf = F::key(load<V>(at + i * block.gap)) - F::kPosInf;
      low = lower(low, above_inf);
      high = higher(high, above_inf);
      finite += above_inf >> (8 * sizeof(Bits) - 1);
    }
  }
  if (fold<Bits>(low, kLower) == 0) return false;
  const uint64_t finite_count = sum_of<Bits>(finite);
  tally.nonfinite += (block.end - block.at) * block.count / sizeof(Bits) - finite_count;
  const Bits largest = finite_count ? Bits(fold<Bits>(high, kHigher) + F::kPosInf) : 0;
  tally.max_finite = higher<uint64_t>(tally.max_finite, largest);
  return true;
}

template <class F>
void look_again(const Block& block, Tally& tally) {
  if constexpr (sizeof(typename F::Bits) > 1) {
    const bool seen_inf = tally.posinf || tally.neginf;
    if (block.count > 1 && !seen_inf && count_nans<F>(block, tally)) return;
  }
  for (int i = 0; i < block.count; ++i) {
    take_census<F>(block.at + i * block.gap, block.end + i * block.gap, tally);
  }
}

template <class F>
void scan_block(const Block& block, Tally& tally) {
  if (block.end - block.at < kVectorBytes) return add_elements<F>(block.at, block.end, tally);
  // Until a zero is seen, the minimum is also the smallest non-zero key. After that, only the
  // smallest non-zero key is still unknown. So each pass needs only one minimum, at the price of
  // reading the block with the first zero twice.
  Extremes<typename F::Bits> found{};
  if (!tally.has_zero) {
    found = extremes<F, false>(block);
    tally.has_zero = found.low == 0;
  }
  if (tally.has_zero) found = extremes<F, true>(block);
  add_nonzero(tally, found.low);
  if constexpr (F::kFloat) {
    if (found.high > F::kMaxFinite) return look_again<F>(block, tally);
  }
  tally.max_finite = higher<uint64_t>(tally.max_finite, found.high);
}

template <class F>
void scan_bytes(const std::byte* at, const std::byte* end, Tally& tally) {
  if (end - at > kBlockBytes) {
    // The head includes the first whole cache line, so that it is long enough for vector loads.
    const std::byte* body = at + to_boundary<typename F::Bits>(at, kCacheLine) + kCacheLine;
    scan_block<F>({at, body, 1, 0}, tally);
    const int64_t gap = (end - body - kCacheLine) / kStreams / kCacheLine * kCacheLine;
    for (int64_t done = 0; done < gap; done += kBlockBytes / kStreams) {
      const int64_t stop = lower(gap, done + kBlockBytes / kStreams);
      scan_block<F>({body + done, body + stop, kStreams, gap}, tally);
    }
    at = body + kStreams * gap;
  }
  scan_block<F>({at, end, 1, 0}, tally);
}

}  // namespace

void scan_run(DType dtype, const std::byte* data, int64_t count, Tally& tally) {
  visit_format(dtype, [&](auto format) {
    using F = decltype(format);
    scan_bytes<F>(data, data + count * int64_t(sizeof(typename F::Bits)), tally);
  });
}

}  // namespace pystate::cpu::PYSTATE_ISA
