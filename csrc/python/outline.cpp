#include "python/outline.h"

#include <algorithm>

#include "python/torch_bridge.h"

namespace pystate::python {
namespace {

// A duplicate is sought only among this many tensors, so that a very long list takes linear time.
constexpr size_t kSearchedTensors = 256;
constexpr int kDeepest = 200;

struct Container {
  PyObject* object;
  const Container* parent;
  int depth;
};

py::object place_of(py::handle tensor, std::vector<py::object>& tensors) {
  for (size_t i = 0; i < std::min(tensors.size(), kSearchedTensors); ++i) {
    if (tensors[i].is(tensor)) return py::int_(i);
  }
  tensors.push_back(py::reinterpret_borrow<py::object>(tensor));
  return py::int_(tensors.size() - 1);
}

py::object walk(py::handle value, std::vector<py::object>& tensors, const Container* parent) {
  PyObject* const object = value.ptr();
  if (value.is_none()) return py::none();
  // Python sets this flag on every collections.abc.Mapping.
  const bool keyed = PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_MAPPING);
  if (!keyed && !PyTuple_Check(object) && !PyList_Check(object)) {
    return torch::is_tensor(value) ? place_of(value, tensors) : py::ellipsis();
  }
  for (const Container* above = parent; above; above = above->parent) {
    if (above->object == object) return py::ellipsis();
  }
  const Container self{object, parent, parent ? parent->depth + 1 : 0};
  if (self.depth > kDeepest) throw py::value_error("the values are nested too deeply");

  if (keyed) {
    // Iterate over a copy, because a user-defined mapping nested inside this one can run any code,
    // and so could change this one.
    py::dict copy = PyDict_CheckExact(object) ? py::reinterpret_steal<py::dict>(PyDict_Copy(object))
                                              : py::dict(value.attr("items")());
    if (!copy) throw py::error_already_set();
    for (const auto& [key, item] : copy) copy[key] = walk(item, tensors, &self);
    return copy;
  }
  const py::tuple items = py::reinterpret_borrow<py::object>(value);
  py::tuple copy(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    py::object child = walk(PyTuple_GET_ITEM(items.ptr(), i), tensors, &self);
    PyTuple_SET_ITEM(copy.ptr(), i, child.release().ptr());
  }
  return PyList_Check(object) ? py::object(py::list(copy)) : copy;
}

}  // namespace

py::object outline(py::handle tree, std::vector<py::object>& tensors) {
  return walk(tree, tensors, nullptr);
}

}  // namespace pystate::python
