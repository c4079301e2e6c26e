#pragma once

#include <vector>

#include "core/dtype.h"
#include "core/tensor_view.h"

namespace pystate {

struct Dim {
  int64_t size;
  int64_t stride;  // in elements
};

// A scan plan describes the cheapest way to read all of a tensor's elements, as rows. A scan
// ignores their order, so a transposed or channels-last tensor becomes one contiguous row, and an
// expanded (stride 0) dimension is read only once.
struct ScanPlan {
  const std::byte* data = nullptr;
  DType dtype = DType::Bool;
  int itemsize = 1;
  int64_t count = 0;   // the number of elements to read
  int64_t repeat = 1;  // how many times each of those elements appears in the tensor
  Dim row{1, 1};
  std::vector<Dim> outer;  // the dimensions other than `row`, innermost first

  bool contiguous() const { return outer.empty() && row.stride == 1; }
  int64_t bytes() const { return count * itemsize; }
};

ScanPlan plan_scan(const TensorView& view, DType dtype);

}  // namespace pystate
