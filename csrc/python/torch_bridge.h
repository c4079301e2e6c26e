#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "core/dtype.h"
#include "core/tensor_view.h"

// All that the extension knows of torch. It goes through Python and DLPack, never libtorch, so one
// binary serves every torch release. Everything here needs the GIL.
namespace pystate::torch {

namespace py = pybind11;

void connect();

struct Tensor {
  TensorView view;
  Device device;
  std::optional<DType> dtype;  // empty for those that no format describes, such as complex
  bool negated;
  uint32_t type_code;  // equal for equal dtypes, of any kind
};

bool is_tensor(py::handle object);

// Empty unless `object` is a plain, strided CPU or CUDA tensor whose memory is all there.
std::optional<Tensor> borrow(py::handle object);

// The same in half the time, for tensors that training itself reads in every step. It leaves
// `negated` false, and refuses a storage that was freed but not one that was only shrunk.
std::optional<Tensor> borrow_in_use(py::handle object);

bool requires_grad(py::handle tensor);

// Null on the CPU.
void* current_stream(Device device);

int thread_count();

#ifdef PYSTATE_CUDA
// Makes a CUDA device current. torch does the switching, since it knows how to switch back without
// creating a context on a device that was never used.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  py::object context_;
};
#endif

}  // namespace pystate::torch
