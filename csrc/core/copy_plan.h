#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/inline.h"

namespace pystate {

// An array of any element type. Owns nothing.
struct RawView {
  std::byte* data;
  int ndim;
  const int64_t* shape;
  const int64_t* strides;
  int64_t stride_unit;  // in bytes: torch counts strides in elements, NumPy in bytes

  int64_t stride(int d) const { return strides[d] * stride_unit; }
};

// One dimension of a destination. The source covers [begin, end) of it; the rest is padding.
struct CopyDim {
  int64_t size, begin, end;
  int64_t from_stride, to_stride;  // in bytes
};

// One block of the destination, every element of which is written once.
struct CopyPlan {
  const std::byte* from;
  std::byte* to;
  int64_t rows;
  size_t first_dim;  // in the job's dims: the row, then the others from the inside out
  int ndim;
};

// Where the rows of a gathered chunk go. It holds equally many from each rank, in rank order, and
// a rank's i-th row of all lands at rank * rank_step + i * row_step, or nowhere if past the end.
struct RowOrder {
  int64_t ranks = 1;
  int64_t rank_step = 0;
  int64_t row_step = 1;
};

constexpr int kWidestItem = 16;

struct CopyJob {
  int itemsize = 1;                     // a power of two, up to kWidestItem
  std::byte padding[kWidestItem] = {};  // one element, repeated
  bool pad_left = false;
  bool bypass_cache = false;  // On a CPU, long rows are then written with non-temporal stores.
  std::vector<CopyPlan> plans;
  std::vector<CopyDim> dims;

  const CopyDim* dims_of(const CopyPlan& plan) const { return dims.data() + plan.first_dim; }
  int64_t elements(const CopyPlan& plan) const { return plan.rows * dims_of(plan)->size; }
  int64_t elements() const;

  void set_padding(const std::byte* element);

  // Plans the copy of a chunk into `out`, after the `done` rows that each rank has there already.
  // Throws std::invalid_argument if it does not fit.
  void add(const RawView& out, const RawView& chunk, RowOrder order, int64_t done);
};

struct RowPlace {
  int64_t from, to;  // byte offsets
  bool covered;      // if not, the whole row is padding
};

PYSTATE_INLINE RowPlace locate_row(const CopyDim* dims, int ndim, uint64_t row) {
  RowPlace place{0, 0, true};
  for (int d = 1; d < ndim; ++d) {
    const CopyDim& dim = dims[d];
    const uint64_t above = d + 1 < ndim ? row / uint64_t(dim.size) : 0;
    const int64_t index = int64_t(row - above * uint64_t(dim.size));
    place.from += (index - dim.begin) * dim.from_stride;
    place.to += index * dim.to_stride;
    place.covered = place.covered && dim.begin <= index && index < dim.end;
    row = above;
  }
  return place;
}

}  // namespace pystate
