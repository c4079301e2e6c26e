// Reads and replaces one attribute of many objects, given their `__dict__`s. A monitor does this
// to every module in every step, where Python's own loops would cost about 1% of the step.
#include "python/bindings.h"

namespace pystate::python {
namespace {

// A model's dicts have left the cache since the last step. Fetching a few ahead hides that.
PyObject* dict_at(const py::tuple& dicts, size_t index) {
  const size_t count = PyTuple_GET_SIZE(dicts.ptr());
  if (index + 16 < count) __builtin_prefetch(PyTuple_GET_ITEM(dicts.ptr(), index + 16));
  if (index + 8 < count && PyDict_Check(PyTuple_GET_ITEM(dicts.ptr(), index + 8))) {
    const auto* const ahead =
        reinterpret_cast<PyDictObject*>(PyTuple_GET_ITEM(dicts.ptr(), index + 8));
    __builtin_prefetch(ahead->ma_keys);
    __builtin_prefetch(ahead->ma_values);
  }
  return PyTuple_GET_ITEM(dicts.ptr(), index);
}

// Returns the value under `key` in each dict, or None for a dict that lacks the key.
py::list read_entries(const py::tuple& dicts, const py::str& key) {
  py::list values(dicts.size());
  for (size_t i = 0; i < dicts.size(); ++i) {
    PyObject* value = PyDict_GetItemWithError(dict_at(dicts, i), key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    PyList_SET_ITEM(values.ptr(), i, Py_NewRef(value ? value : Py_None));
  }
  return values;
}

// Stores values[i] under `key` in dicts[i], and returns the old values. The returned list keeps the
// old values alive, so no finaliser can run partway through the swap.
py::list swap_entries(const py::tuple& dicts, const py::str& key, const py::list& values) {
  if (values.size() != dicts.size()) throw py::value_error("each dict needs one value");
  const py::list earlier = read_entries(dicts, key);
  for (size_t i = 0; i < dicts.size(); ++i) {
    PyObject* const dict = PyTuple_GET_ITEM(dicts.ptr(), i);
    if (PyDict_SetItem(dict, key.ptr(), PyList_GET_ITEM(values.ptr(), i)) != 0) {
      throw py::error_already_set();
    }
  }
  return earlier;
}

// Returns whether each dict still has its size, and the first ones the same values in the same
// order. `values` holds those dicts' values end to end.
bool are_unchanged(const py::tuple& dicts, const py::tuple& sizes, const py::tuple& values) {
  if (sizes.size() != dicts.size()) throw py::value_error("each dict needs one size");
  const size_t value_count = values.size();
  for (size_t i = 0, next = 0, count = dicts.size(); i < count; ++i) {
    PyObject* const dict = dict_at(dicts, i);
    if (!PyDict_Check(dict)) throw py::type_error("are_unchanged takes dicts");
    const Py_ssize_t size = PyDict_GET_SIZE(dict);
    if (size != PyLong_AsSsize_t(PyTuple_GET_ITEM(sizes.ptr(), i))) return false;
    PyObject* value;
    for (Py_ssize_t at = 0; next < value_count && PyDict_Next(dict, &at, nullptr, &value);) {
      if (value != PyTuple_GET_ITEM(values.ptr(), next++)) return false;
    }
  }
  return true;
}

// A descriptor's `__get__`. It returns the descriptor's `function` as a method while its `is_on()`
// is true, and otherwise None.
PyObject* method_while_on(PyObject*, PyObject* const* given, Py_ssize_t count) {
  static PyObject* const is_on = PyUnicode_InternFromString("is_on");
  if (count < 2 || given[1] == Py_None) Py_RETURN_NONE;
  const auto answer = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(given[0], is_on));
  if (!answer) return nullptr;
  if (PyObject_IsTrue(answer.ptr()) != 1) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  const auto function =
      py::reinterpret_steal<py::object>(PyObject_GetAttrString(given[0], "function"));
  return function ? PyMethod_New(function.ptr(), given[1]) : nullptr;
}

PyMethodDef get_method = {
    "__get__", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(method_while_on)),
    METH_FASTCALL, nullptr};

}  // namespace

void bind_attributes(py::module_& module) {
  const auto get = py::reinterpret_steal<py::object>(PyCFunction_New(&get_method, nullptr));
  module.attr("method_while_on") =
      py::reinterpret_steal<py::object>(PyInstanceMethod_New(get.ptr()));
  module.def("are_unchanged", &are_unchanged);
  module.def("read_entries", &read_entries);
  module.def("swap_entries", &swap_entries);
}

}  // namespace pystate::python
