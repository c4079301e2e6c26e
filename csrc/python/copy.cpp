// The fast paths of pad_concat, reorder and pack_small, which pystate.kernels documents.
#include "cpu/copy.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "python/bindings.h"
#include "python/torch_bridge.h"

#ifdef PYSTATE_CUDA
#include "cuda/copy.h"
#endif

namespace pystate::python {
namespace {

constexpr int64_t kBytesWorthThreads = 128 * 1024;
// A result this large has left the cache since the system zeroed its pages, so `reorder` writes it
// with non-temporal stores.
constexpr int64_t kBytesBeyondCache = 64 << 20;

struct Array {
  RawView view;
  int itemsize;
  Device device;
  uint32_t tensor_type = 0;
  py::handle array_type;  // a NumPy dtype, which the array keeps alive

  bool has_dtype_of(const Array& other) const {
    if (!array_type || !other.array_type) return tensor_type == other.tensor_type;
    return array_type.is(other.array_type) || array_type.equal(other.array_type);
  }

  bool goes_with(const Array& other) const {
    return view.ndim == other.view.ndim && itemsize == other.itemsize && device == other.device;
  }
};

// These types are looked up once and never released, because the extension is never unloaded.
py::handle ndarray_type, memmap_type;

// Accepts only ndarray and memmap. Other subclasses, such as masked arrays, may have state that a
// copy of their memory would lose.
bool is_plain_array(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(ndarray_type) || type.is(memmap_type);
}

// Returns a view of a tensor or NumPy array. Returns nullopt unless copying its bytes copies its
// values, it has at least one dimension, and the kernels support its element size.
std::optional<Array> borrow_array(py::handle object) {
  Array array;
  if (torch::is_tensor(object)) {
    const auto tensor = torch::borrow(object);
    if (!tensor || tensor->negated) return {};
    const TensorView& view = tensor->view;
    array = {{view.data, view.ndim, view.shape, view.strides, view.itemsize},
             view.itemsize,
             tensor->device,
             tensor->type_code,
             {}};
  } else if (is_plain_array(object)) {
    static_assert(sizeof(py::ssize_t) == sizeof(int64_t));
    const auto numpy = py::reinterpret_borrow<py::array>(object);
    constexpr uint64_t kHoldsObjects = 1;
    if (numpy.dtype().flags() & kHoldsObjects) return {};
    array = {{static_cast<std::byte*>(const_cast<void*>(numpy.data())), int(numpy.ndim()),
              reinterpret_cast<const int64_t*>(numpy.shape()),
              reinterpret_cast<const int64_t*>(numpy.strides()), 1},
             int(numpy.itemsize()),
             Device{},
             0,
             numpy.dtype()};
  } else {
    return {};
  }
  if (array.view.ndim == 0 || array.itemsize == 0 || kWidestItem % array.itemsize) return {};
  return array;
}

// Borrows all the objects. Returns an empty vector unless every one can be borrowed and they agree
// in library, dtype, device and number of dimensions. With `in_graph`, none may require a gradient.
// All checks share one pass, because with many small tensors each pass costs a cache miss per
// tensor.
std::vector<Array> borrow_all(const py::tuple& objects, bool in_graph) {
  std::vector<Array> arrays;
  arrays.reserve(objects.size());
  for (const py::handle object : objects) {
    const auto array = borrow_array(object);
    if (!array || (in_graph && !array->array_type && torch::requires_grad(object))) return {};
    arrays.push_back(*array);
    if (!array->goes_with(arrays[0]) || !array->has_dtype_of(arrays[0])) return {};
  }
  return arrays;
}

CopyJob plan(const Array& out, const std::vector<Array>& chunks, RowOrder order, int64_t done,
             std::string_view padding, bool pad_left) {
  CopyJob job;
  job.itemsize = out.itemsize;
  job.pad_left = pad_left;
  if (!padding.empty()) {
    if (int(padding.size()) != out.itemsize) throw py::value_error("padding must be one element");
    job.set_padding(reinterpret_cast<const std::byte*>(padding.data()));
  }
  job.plans.reserve(chunks.size() * order.ranks);
  job.dims.reserve(job.plans.capacity() * 2);
  for (const Array& chunk : chunks) {
    job.add(out.view, chunk.view, order, done);
    done += chunk.view.shape[0] / order.ranks;
  }
  return job;
}

void run(const CopyJob& job, Device device) {
  if (device.is_cuda()) {
#ifdef PYSTATE_CUDA
    const torch::DeviceGuard guard(device);
    return cuda::copy(job, torch::current_stream(device));
#else
    throw std::runtime_error("pystate was built without CUDA");
#endif
  }
  const int64_t bytes = job.elements() * job.itemsize;
  const int threads = bytes >= kBytesWorthThreads ? torch::thread_count() : 1;
  std::optional<py::gil_scoped_release> released;
  if (bytes >= kBytesWorthReleasingGil) released.emplace();
  cpu::copy(job, threads);
}

// Pads and concatenates the parts, or returns None if the kernels cannot handle them.
// `prepare(shape, ragged)` returns the array for the result and the bytes of one padding element.
// The parts come as a tuple, so that none can be freed while the GIL is released.
py::object pad_concat(const py::tuple& objects, bool in_graph, bool pad_left,
                      const py::function& prepare) {
  const std::vector<Array> parts = borrow_all(objects, in_graph);
  if (parts.empty()) return py::none();
  std::vector<int64_t> shape(parts[0].view.ndim);
  int64_t covered = 0;
  for (const Array& part : parts) {
    uint64_t count = part.view.shape[0];
    shape[0] += part.view.shape[0];
    for (size_t d = 1; d < shape.size(); ++d) {
      shape[d] = std::max(shape[d], part.view.shape[d]);
      count *= part.view.shape[d];
    }
    covered += count;
  }
  py::list sizes;
  uint64_t count = 1;
  for (const int64_t size : shape) {
    sizes.append(size);
    count *= size;
  }

  const py::tuple prepared = prepare(sizes, int64_t(count) != covered);
  const py::object result = prepared[0];
  const auto out = borrow_array(result);
  if (!out || !out->goes_with(parts[0])) return py::none();
  const CopyJob job = plan(*out, parts, {}, 0, prepared[1].cast<py::bytes>(), pad_left);
  if (!out->device.is_cuda()) cpu::prefer_huge_pages(out->view.data, count * out->itemsize);
  run(job, out->device);
  return result;
}

// Copies gathered chunks into `result` (see RowOrder). Returns false, and writes nothing, if the
// kernels cannot handle the arrays.
bool reorder(py::handle result, const py::tuple& objects, int64_t ranks, int64_t rank_step,
             int64_t row_step, int64_t done, const py::bytes& padding, bool pad_left) {
  const auto out = borrow_array(result);
  const std::vector<Array> chunks = borrow_all(objects, false);
  if (!out || chunks.empty() || !out->goes_with(chunks[0]) || !out->has_dtype_of(chunks[0]))
    return false;
  CopyJob job = plan(*out, chunks, {ranks, rank_step, row_step}, done, padding, pad_left);
  job.bypass_cache = out->view.shape[0] * out->view.stride(0) >= kBytesBeyondCache;
  run(job, out->device);
  return true;
}

bool copy_bytes(py::handle result, py::handle object) {
  const auto out = borrow_array(result), source = borrow_array(object);
  if (!out || !source || !out->goes_with(*source) || out->device.is_cuda()) return false;
  run(plan(*out, {*source}, {}, 0, {}, false), out->device);
  return true;
}

void touch_pages(py::array array) {
  if (!(array.flags() & py::array::c_style)) throw py::value_error("the array must be contiguous");
  auto* const data = static_cast<std::byte*>(array.mutable_data());
  const int64_t bytes = array.nbytes();
  const int threads = torch::thread_count();
  const py::gil_scoped_release released;
  if (bytes) cpu::touch_pages(data, bytes, threads);
}

// Returns the index of `dtype` in _DTYPES of pystate/kernels/_pack.py, or nullopt if it is not
// there.
std::optional<int64_t> packed_dtype(std::optional<DType> dtype) {
  if (dtype >= DType::Float16) return int64_t(*dtype) - int64_t(DType::Float16);
  return dtype == DType::Int64 ? std::optional<int64_t>(4) : std::nullopt;
}

bool is_row_major(const TensorView& view) {
  int64_t expected = 1;
  for (int d = view.ndim - 1; d >= 0; expected *= view.shape[d--]) {
    if (view.shape[d] > 1 && view.strides[d] != expected) return false;
  }
  return true;
}

// Copies small contiguous tensors into one block of memory. It packs only those on the same device
// as the first tensor that qualifies. `allocate(like, bytes)` returns a GPU's block, or None.
// Returns the block, its layout, and the indices of the unpacked items other than None and bool
// tensors.
py::tuple pack(const py::tuple& objects, int64_t most_bytes, const py::function& allocate) {
  constexpr int64_t kUnit = 2, kOne = 1;  // Every packed dtype's size is a multiple of kUnit bytes.
  struct Piece {
    std::byte* data;
    int64_t units, offset, place;
  };
  std::vector<Piece> pieces;
  std::vector<int64_t> layout(objects.size());
  pieces.reserve(objects.size());
  layout.reserve(5 * objects.size());
  py::list left;
  Device device;
  int64_t bytes = 0;
  for (int64_t place = 0; place < int64_t(objects.size()); ++place) {
    const py::handle object = PyTuple_GET_ITEM(objects.ptr(), place);
    const auto tensor = torch::borrow_in_use(object);
    if (object.is_none() || (tensor && tensor->dtype == DType::Bool)) continue;
    const auto dtype = tensor ? packed_dtype(tensor->dtype) : std::nullopt;
    const int64_t size = dtype ? tensor->view.numel() * tensor->view.itemsize : 0;
    if (!dtype || size > most_bytes || !is_row_major(tensor->view) ||
        !(pieces.empty() || tensor->device == device)) {
      left.append(place);
      continue;
    }
    const TensorView& view = tensor->view;
    device = tensor->device;
    pieces.push_back({view.data, size / kUnit, bytes, place});
    layout[place] = int64_t(layout.size());
    layout.insert(layout.end(), {bytes, *dtype, view.ndim});
    layout.insert(layout.end(), view.shape, view.shape + view.ndim);
    bytes += (size + kWidestItem - 1) / kWidestItem * kWidestItem;
  }

  const py::bytes records(reinterpret_cast<const char*>(layout.data()),
                          layout.size() * sizeof(int64_t));
  if (!pieces.empty() && !device.is_cuda()) {  // Making a tensor would take longer than the copy.
    py::bytearray block(nullptr, bytes + kWidestItem);
    for (const Piece& piece : pieces) {
      char* const target = PyByteArray_AS_STRING(block.ptr()) + piece.offset;
      if (piece.units) std::memcpy(target, piece.data, piece.units * kUnit);
    }
    return py::make_tuple(block, records, left);
  }
  const py::object block = pieces.empty() ? py::none() : allocate(objects[pieces[0].place], bytes);
  if (block.is_none()) {
    for (const Piece& piece : pieces) left.append(piece.place);
    return py::make_tuple(block, py::bytes(), left);
  }
  const torch::Tensor out = torch::borrow(block).value();
  if (!(out.device == device) || out.view.numel() * out.view.itemsize < bytes) {
    throw py::value_error("the block does not fit the tensors that are to be packed");
  }
  CopyJob job;
  job.itemsize = kUnit;
  for (const Piece& piece : pieces) {
    job.add({out.view.data + piece.offset, 1, &piece.units, &kOne, kUnit},
            {piece.data, 1, &piece.units, &kOne, kUnit}, {}, 0);
  }
  run(job, device);
  return py::make_tuple(block, records, left);
}

}  // namespace

void bind_copy(py::module_& module) {
  const py::module_ numpy = py::module_::import("numpy");
  ndarray_type = py::object(numpy.attr("ndarray")).release();
  memmap_type = py::object(numpy.attr("memmap")).release();

  module.def("copy_bytes", &copy_bytes);
  module.def("pack", &pack);
  module.def("pad_concat", &pad_concat);
  module.def("reorder", &reorder);
  module.def("touch_pages", &touch_pages);
}

}  // namespace pystate::python
