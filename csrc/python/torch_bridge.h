#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "core/dtype.h"
#include "core/tensor_view.h"

// The extension's only interface to torch. It uses Python and DLPack, never libtorch, so one binary
// serves every supported torch release. Every function here needs the GIL.
namespace pystate::torch {

namespace py = pybind11;

// Imports torch and looks up what the other functions use. It must be called first.
void connect();

struct Tensor {
  TensorView view;
  Device device;
  // This is empty for a dtype that DType does not list, such as a complex one.
  std::optional<DType> dtype;
  bool negated;
  uint32_t type_code;  // Identifies the dtype, even when `dtype` is empty.
};

bool is_tensor(py::handle object);
// Returns whether the object's type is Tensor itself.
bool is_plain_tensor(py::handle object);

// Returns a non-owning view of `object`. Returns nullopt unless it is a strided CPU or CUDA tensor,
// of type Tensor or Parameter exactly, whose storage holds all of its elements.
std::optional<Tensor> borrow(py::handle object);

// Returns whether `borrow` would succeed if the kernels could read every kind of device.
bool has_storage(py::handle object);

// Works like `borrow` in half the time, for tensors that training itself reads in every step. It
// always leaves `negated` false. It rejects a freed storage, but does not detect a shrunken one.
std::optional<Tensor> borrow_in_use(py::handle object);

bool requires_grad(py::handle tensor);

// Returns torch's current CUDA stream on `device`, or null for the CPU.
void* current_stream(Device device);

int thread_count();

#ifdef PYSTATE_CUDA
// Makes a CUDA device current for the guard's lifetime. It lets torch do the switching, because
// torch can switch back without creating a context on a device that was never used.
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
