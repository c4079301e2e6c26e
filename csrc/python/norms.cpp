// The fast path of norms, which pystate.kernels documents.
#include "cpu/norms.h"

#include <cmath>
#include <cstring>
#include <string_view>
#include <vector>

#include "python/scan.h"

#ifdef PYSTATE_CUDA
#include "cuda/norms.h"
#endif

namespace pystate::python {
namespace {

Norm* rows_of(const torch::Tensor& table, size_t count) {
  const TensorView& view = table.view;
  if (table.dtype != DType::Float64 || view.ndim != 2 || size_t(view.shape[0]) != count ||
      view.shape[1] != 2 || view.strides[1] != 1 || (count > 1 && view.strides[0] != 2)) {
    throw py::value_error("norms needs a contiguous float64 matrix with one row for each tensor");
  }
  return reinterpret_cast<Norm*>(view.data);
}

std::optional<ScanPlan> plan_norm(py::handle object, Device device) {
  const auto tensor = torch::borrow_in_use(object);
  if (!tensor || !tensor->dtype) return {};
  if (*tensor->dtype <= DType::Int64) return ScanPlan{};
  if (*tensor->dtype < DType::Float16 || !(tensor->device == device)) return {};
  ScanPlan plan = plan_scan(tensor->view, *tensor->dtype);
  if (plan.repeat != 1) return {};
  return plan;
}

// Merges tensors[i] into row i of `out`, ignoring None and integer or bool tensors. Returns the
// indices of the tensors that the caller must handle: those on a different device from `out`, and
// those that the kernel cannot read.
py::list norms(const py::tuple& tensors, py::handle out) {
  const torch::Tensor table = torch::borrow(out).value();
  Norm* const rows = rows_of(table, tensors.size());
  std::vector<ScanPlan> plans(tensors.size());  // An empty plan reads nothing.
  py::list left;
  for (size_t i = 0; i < plans.size(); ++i) {
    const py::handle item = PyTuple_GET_ITEM(tensors.ptr(), i);
    if (item.is_none()) continue;
    if (auto plan = plan_norm(item, table.device)) {
      plans[i] = std::move(*plan);
    } else {
      left.append(i);
    }
  }
  if (!table.device.is_cuda()) {
    reduce_on_cpu(cpu::norms, plans.data(), rows, plans.size());
    return left;
  }
#ifdef PYSTATE_CUDA
  const torch::DeviceGuard guard(table.device);
  cuda::norms(plans.data(), rows, plans.size(), torch::current_stream(table.device));
  return left;
#else
  throw std::runtime_error("pystate was built without CUDA");
#endif
}

// Returns the rows as bytes, or None unless the CPU's kernel can read every tensor. On a tiny
// step, making a tensor for the rows would take as long as filling it.
py::object norms_on_cpu(const py::tuple& tensors) {
  std::vector<ScanPlan> plans(tensors.size());
  for (size_t i = 0; i < plans.size(); ++i) {
    const py::handle item = PyTuple_GET_ITEM(tensors.ptr(), i);
    if (item.is_none()) continue;
    auto plan = plan_norm(item, Device{});
    if (!plan) return py::none();
    plans[i] = std::move(*plan);
  }
  std::vector<Norm> rows(plans.size());
  reduce_on_cpu(cpu::norms, plans.data(), rows.data(), plans.size());
  return py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Norm));
}

// Sums up the first `count` rows: their largest magnitude, their sum of squares, and how many are
// zero. The last result says whether the next rows are within their `tolerances`: 0 admits only
// finite values, 1 also inf, and 2 also NaN.
py::tuple summarize_norms(const py::bytes& table, size_t count, const py::bytes& tolerances) {
  const std::string_view bytes = table, allowed = tolerances;
  if (bytes.size() < (count + allowed.size()) * sizeof(Norm)) {
    throw py::value_error("the table of norms has too few rows");
  }
  double largest = 0, squares = 0, row[2];
  size_t zeros = 0;
  bool are_tolerated = true;
  for (size_t i = 0; i < count + allowed.size(); ++i) {
    std::memcpy(row, bytes.data() + i * sizeof(Norm), sizeof(row));
    if (i >= count) {
      are_tolerated &= !std::isfinite(row[0]) + std::isnan(row[0]) <= allowed[i - count];
      continue;
    }
    if (row[0] > largest || std::isnan(row[0])) largest = row[0];
    squares += row[1];
    zeros += row[1] == 0;
  }
  return py::make_tuple(largest, squares, zeros, are_tolerated);
}

}  // namespace

void bind_norms(py::module_& module) {
  module.def("norms", &norms);
  module.def("norms_on_cpu", &norms_on_cpu);
  module.def("summarize_norms", &summarize_norms);
}

}  // namespace pystate::python
