#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/inline.h"

namespace pystate {

// A non-owning view of an array of any element type.
struct RawView {
  std::byte* data;
  int ndim;
  const int64_t* shape;
  const int64_t* strides;
  // The bytes in one unit of `strides`: torch counts strides in elements, NumPy in bytes.
  int64_t stride_unit;

  int64_t stride(int d) const { return strides[d] * stride_unit; }
};

// One dimension of a destination. The source covers [begin, end), and the rest is padding.
struct CopyDim {
  int64_t size, begin, end;
  int64_t from_stride, to_stride;  // in bytes
};

// A copy plan describes one block of the destination as rows along its innermost dimension. Each
// element of the block is written once, either from the source or with padding.
struct CopyPlan {
  const std::byte* from;
  std::byte* to;
  int64_t rows;
  // The index in CopyJob::dims of this plan's dimensions, which are stored innermost first.
  size_t first_dim;
  int ndim;
};

// Says where the rows (indices of dimension 0) of a gathered chunk go. A chunk holds the same
// number of rows from each rank, in rank order. A rank's i-th row, counted over all chunks, goes to
// row rank * rank_step + i * row_step, or is dropped if that is past the end.
struct RowOrder {
  int64_t ranks = 1;
  int64_t rank_step = 0;
  int64_t row_step = 1;
};

constexpr int kWidestItem = 16;

// All the plans of one copy, and the settings that they share.
struct CopyJob {
  int itemsize = 1;                     // a power of two, up to kWidestItem
  std::byte padding[kWidestItem] = {};  // one element, repeated
  bool pad_left = false;
  bool bypass_cache = false;  // If true, the CPU writes long rows with non-temporal stores.
  std::vector<CopyPlan> plans;
  std::vector<CopyDim> dims;

  const CopyDim* dims_of(const CopyPlan& plan) const { return dims.data() + plan.first_dim; }
  int64_t elements(const CopyPlan& plan) const { return plan.rows * dims_of(plan)->size; }
  int64_t elements() const;

  void set_padding(const std::byte* element);

  // Plans the copy of `chunk` into `out`, after the `done` rows that each rank already has there.
  // Throws std::invalid_argument if the chunk does not fit.
  void add(const RawView& out, const RawView& chunk, RowOrder order, int64_t done);
};

struct RowPlace {
  int64_t from, to;  // byte offsets
  bool covered;      // If false, the whole row is padding.
};

// Returns the offsets of a plan's `row`-th row in the source and in the destination.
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
