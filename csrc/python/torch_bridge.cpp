#include "python/torch_bridge.h"

#include "python/dlpack_abi.h"

#ifdef PYSTATE_CUDA
#include "cuda/runtime.h"
#endif

namespace pystate::torch {
namespace {

// These objects are looked up once and never released, because the extension is never unloaded.
struct {
  const dlpack::ExchangeApi* api;
  py::handle module, tensor_type, parameter_type, strided, get_num_threads;
  // These are unbound methods, so calling them needs no attribute lookup.
  py::handle untyped_storage, storage_offset, data_ptr, nbytes, is_neg;
  py::handle requires_grad, layout;  // interned attribute names
} known;

// Calls `method(object)`. Returns null if it raises an Exception, but propagates other errors, such
// as KeyboardInterrupt.
py::object try_method(py::handle object, py::handle method) {
  PyObject* result = PyObject_CallOneArg(method.ptr(), object.ptr());
  if (!result) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
  }
  return py::reinterpret_steal<py::object>(result);
}

struct Span {
  uintptr_t begin, end;
};

std::optional<Span> storage_of(py::handle tensor) {
  const py::object storage = try_method(tensor, known.untyped_storage);
  if (!storage) return {};
  const py::object address = try_method(storage, known.data_ptr);
  const py::object size = try_method(storage, known.nbytes);
  if (!address || !size) return {};
  const uintptr_t begin = PyLong_AsSize_t(address.ptr()), bytes = PyLong_AsSize_t(size.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return Span{begin, begin + bytes};
}

// Returns whether the storage holds every element of the view. The check is needed because DLPack
// returns a pointer even when the tensor's storage was freed or shrunk.
bool lies_within(const TensorView& view, Span storage) {
  if (view.numel() == 0) return true;
  uintptr_t extent = 1;
  for (int d = 0; d < view.ndim; ++d) {
    if (view.strides[d] < 0) return false;
    extent += uintptr_t(view.shape[d] - 1) * uintptr_t(view.strides[d]);
  }
  const auto begin = reinterpret_cast<uintptr_t>(view.data);
  return storage.begin != 0 && begin >= storage.begin &&
         begin + extent * view.itemsize <= storage.end;
}

constexpr struct {
  uint8_t code, bits;
  DType dtype;
} kDTypes[] = {
    {dlpack::kFloat, 32, DType::Float32},
    {dlpack::kBFloat, 16, DType::BFloat16},
    {dlpack::kFloat, 16, DType::Float16},
    {dlpack::kFloat, 64, DType::Float64},
    {dlpack::kBool, 8, DType::Bool},
    {dlpack::kInt, 64, DType::Int64},
    {dlpack::kInt, 32, DType::Int32},
    {dlpack::kInt, 16, DType::Int16},
    {dlpack::kInt, 8, DType::Int8},
    {dlpack::kUInt, 64, DType::UInt64},
    {dlpack::kUInt, 32, DType::UInt32},
    {dlpack::kUInt, 16, DType::UInt16},
    {dlpack::kUInt, 8, DType::UInt8},
    {dlpack::kFloat8E4M3FN, 8, DType::Float8E4M3FN},
    {dlpack::kFloat8E4M3FNUZ, 8, DType::Float8E4M3FNUZ},
    {dlpack::kFloat8E5M2, 8, DType::Float8E5M2},
    {dlpack::kFloat8E5M2FNUZ, 8, DType::Float8E5M2FNUZ},
    {dlpack::kFloat8E8M0FNU, 8, DType::Float8E8M0FNU},
};

std::optional<DType> dtype_of(dlpack::DataType type) {
  for (const auto& row : kDTypes) {
    if (type.code == row.code && type.bits == row.bits && type.lanes == 1) return row.dtype;
  }
  return {};
}

const dlpack::ExchangeApi* find_exchange_api() {
  const py::object capsule =
      py::getattr(known.tensor_type, "__dlpack_c_exchange_api__", py::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api && api->major_version != dlpack::kMajorVersion) api = api->older;
  if (!api || !api->view_of) {
    throw py::import_error("torch " +
                           py::str(known.module.attr("__version__")).cast<std::string>() +
                           " lacks DLPack's exchange API, version 1: install torch 2.10 or newer");
  }
  return api;
}

// Accepts only Tensor and Parameter, because another subclass's memory need not hold its values.
bool is_plain(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(known.tensor_type) || type.is(known.parameter_type);
}

enum class Devices { Readable, Any };

std::optional<Tensor> view_through_dlpack(py::handle object, Devices devices = Devices::Readable) {
  dlpack::Tensor raw;
  if (known.api->view_of(object.ptr(), &raw) != 0) {
    PyErr_Clear();
    return {};
  }
  // ROCm's tensors are CUDA tensors to torch, but have a device type of their own here.
  const bool is_readable = raw.device_type == dlpack::kCpu || raw.device_type == dlpack::kCuda;
  const bool is_meta = raw.device_type == dlpack::kExtension && !raw.data;
  if (is_meta || (!is_readable && devices == Devices::Readable)) return {};
  const TensorView view{static_cast<std::byte*>(raw.data) + raw.byte_offset,
                        (raw.dtype.bits * raw.dtype.lanes + 7) / 8, raw.ndim, raw.shape,
                        raw.strides};
  const Device device =
      raw.device_type == dlpack::kCuda ? Device{Device::Kind::Cuda, raw.device_id} : Device{};
  const uint32_t type_code = raw.dtype.code | raw.dtype.bits << 8 | raw.dtype.lanes << 16;
  return Tensor{view, device, dtype_of(raw.dtype), false, type_code};
}

std::optional<Tensor> checked_view(py::handle object, Devices devices) {
  if (!is_plain(object)) return {};
  // Check the storage first, because DLPack is slow to reject a tensor: each error builds a C++
  // backtrace.
  const std::optional<Span> storage = storage_of(object);
  const py::object negated = try_method(object, known.is_neg);
  if (!storage || !negated || (storage->begin == 0 && storage->end != 0)) return {};
  std::optional<Tensor> tensor = view_through_dlpack(object, devices);
  if (!tensor || !lies_within(tensor->view, *storage)) return {};
  tensor->negated = negated.ptr() == Py_True;
  return tensor;
}

}  // namespace

void connect() {
  const auto keep = [](py::object object) { return object.release(); };
  known.module = keep(py::module_::import("torch"));
  known.tensor_type = keep(known.module.attr("Tensor"));
  known.parameter_type = keep(known.module.attr("nn").attr("Parameter"));
  known.get_num_threads = keep(known.module.attr("get_num_threads"));
  // The base classes are native, so their methods run no Python.
  const py::object tensor = known.tensor_type.attr("__base__");
  const py::object storage = known.module.attr("UntypedStorage").attr("__base__");
  known.untyped_storage = keep(tensor.attr("untyped_storage"));
  known.storage_offset = keep(tensor.attr("storage_offset"));
  known.is_neg = keep(tensor.attr("is_neg"));
  known.data_ptr = keep(storage.attr("data_ptr"));
  known.nbytes = keep(storage.attr("nbytes"));
  known.requires_grad = PyUnicode_InternFromString("requires_grad");
  known.layout = PyUnicode_InternFromString("layout");
  known.strided = keep(known.module.attr("strided"));
  known.api = find_exchange_api();
}

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(known.tensor_type.ptr()));
}

bool is_plain_tensor(py::handle object) {
  return py::type::handle_of(object).is(known.tensor_type);
}

std::optional<Tensor> borrow(py::handle object) { return checked_view(object, Devices::Readable); }

bool has_storage(py::handle object) { return checked_view(object, Devices::Any).has_value(); }

std::optional<Tensor> borrow_in_use(py::handle object) {
  // Check the layout first, because DLPack would take a millisecond to reject a sparse gradient.
  if (!is_plain(object) || !py::getattr(object, known.layout).is(known.strided)) return {};
  const py::object offset = try_method(object, known.storage_offset);
  const std::optional<Tensor> tensor = offset ? view_through_dlpack(object) : std::nullopt;
  if (!tensor) return {};
  // A freed storage has a null base pointer, so the tensor's address is null or just its offset.
  const TensorView& view = tensor->view;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  const bool freed = address == 0 || address == offset.cast<uintptr_t>() * view.itemsize;
  return freed && view.numel() != 0 ? std::nullopt : tensor;
}

bool requires_grad(py::handle tensor) {
  return py::getattr(tensor, known.requires_grad).ptr() == Py_True;
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.is_cuda() && known.api->current_stream(dlpack::kCuda, device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

// Asks torch, because omp_get_max_threads is wrong in a new thread until torch has run there.
int thread_count() { return known.get_num_threads().cast<int>(); }

#ifdef PYSTATE_CUDA
DeviceGuard::DeviceGuard(Device device) {
  if (cuda::current_device() == device.index) return;
  py::object context = known.module.attr("cuda").attr("device")(device.index);
  context.attr("__enter__")();
  context_ = std::move(context);
}

DeviceGuard::~DeviceGuard() {
  if (!context_) return;
  try {
    context_.attr("__exit__")(py::none(), py::none(), py::none());
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("restoring the current CUDA device");
  }
}
#endif

}  // namespace pystate::torch
