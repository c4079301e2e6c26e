// The fast path of checksums, which pystate.kernels documents.
#include "cpu/checksum.h"

#include <vector>

#include "python/scan.h"

#ifdef PYSTATE_CUDA
#include "cuda/checksum.h"
#endif

namespace pystate::python {
namespace {

// Adds the checksum of tensors[i] to out[i]. Returns the indices of the tensors that the caller
// must handle: those on a different device from `out`, and those that the kernel cannot read.
py::list checksums(const py::tuple& tensors, py::handle out) {
  const torch::Tensor table = torch::borrow(out).value();
  const TensorView& view = table.view;
  if (table.dtype != DType::Int64 || view.ndim != 1 || size_t(view.shape[0]) != tensors.size() ||
      (tensors.size() > 1 && view.strides[0] != 1)) {
    throw py::value_error("checksums needs a contiguous int64 vector with a place for each tensor");
  }
  std::vector<ScanPlan> plans(tensors.size());  // An empty plan reads nothing.
  py::list left;
  for (size_t i = 0; i < plans.size(); ++i) {
    const auto tensor = torch::borrow_in_use(PyTuple_GET_ITEM(tensors.ptr(), i));
    const bool is_readable = tensor && tensor->dtype && tensor->device == table.device;
    if (is_readable) plans[i] = plan_scan(tensor->view, *tensor->dtype);
    if (!is_readable || plans[i].repeat != 1) {
      plans[i] = {};
      left.append(i);
    }
  }
  Checksum* const records = reinterpret_cast<Checksum*>(view.data);
  if (!table.device.is_cuda()) {
    reduce_on_cpu(cpu::checksums, plans.data(), records, plans.size());
    return left;
  }
#ifdef PYSTATE_CUDA
  const torch::DeviceGuard guard(table.device);
  cuda::checksums(plans.data(), records, plans.size(), torch::current_stream(table.device));
  return left;
#else
  throw std::runtime_error("pystate was built without CUDA");
#endif
}

}  // namespace

void bind_checksums(py::module_& module) { module.def("checksums", &checksums); }

}  // namespace pystate::python
