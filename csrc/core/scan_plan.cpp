#include "core/scan_plan.h"

#include <algorithm>

namespace pystate {

ScanPlan plan_scan(const TensorView& view, DType dtype) {
  ScanPlan plan;
  plan.data = view.data;
  plan.dtype = dtype;
  plan.itemsize = view.itemsize;
  if (view.numel() == 0) return plan;

  // The element count fits in 63 bits, so fewer than 64 dimensions have a size above 1.
  Dim dims[64];
  int ndim = 0;
  plan.count = 1;
  for (int d = view.ndim - 1; d >= 0; --d) {
    if (view.shape[d] == 1) continue;
    if (view.strides[d] == 0) {
      plan.repeat *= view.shape[d];
    } else {
      plan.count *= view.shape[d];
      dims[ndim++] = {view.shape[d], view.strides[d]};
    }
  }
  if (ndim == 0) return plan;

  std::sort(dims, dims + ndim, [](const Dim& a, const Dim& b) { return a.stride < b.stride; });
  plan.row = dims[0];
  for (int d = 1; d < ndim; ++d) {
    Dim& last = plan.outer.empty() ? plan.row : plan.outer.back();
    if (dims[d].stride == last.size * last.stride) {
      last.size *= dims[d].size;
    } else {
      plan.outer.push_back(dims[d]);
    }
  }
  return plan;
}

}  // namespace pystate
