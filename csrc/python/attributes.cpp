// Reads and replaces one attribute of many objects, given their `__dict__`s. A monitor does this
// to every module in every step, where Python's own loops would cost about 1% of the step.
#include "python/bindings.h"

namespace pystate::python {
namespace {

// Returns the value under `key` in each dict, or None for a dict that lacks the key.
py::list read_entries(const py::tuple& dicts, const py::str& key) {
  py::list values(dicts.size());
  for (size_t i = 0; i < dicts.size(); ++i) {
    PyObject* value = PyDict_GetItemWithError(PyTuple_GET_ITEM(dicts.ptr(), i), key.ptr());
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

}  // namespace

void bind_attributes(py::module_& module) {
  module.def("read_entries", &read_entries);
  module.def("swap_entries", &swap_entries);
}

}  // namespace pystate::python
