// Finds the lines that led to the current call. A monitor does this for every call that it keeps.
#include "python/frames.h"

#include <frameobject.h>

namespace pystate::python {

py::tuple calling_lines(py::handle owners) {
  const auto steal = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  py::object lines[2];
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held && !lines[1]) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object code = steal(PyFrame_GetCode(frame));
    const py::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    const py::object owner = steal(PyObject_GetItem(owners.ptr(), file.ptr()));
    if (!owner) throw py::error_already_set();
    const long distance = PyLong_AsLong(owner.ptr());
    if (distance == 2 || (distance == 1 && !lines[0])) {
      const py::object line = py::make_tuple(file, PyFrame_GetLineNumber(frame));
      if (!lines[0]) lines[0] = line;
      if (distance == 2) lines[1] = line;
    }
    held = steal(PyFrame_GetBack(frame));
  }
  for (py::object& line : lines) {
    if (!line) line = py::make_tuple(py::none(), py::none());
  }
  return py::make_tuple(lines[0], lines[1]);
}

void bind_frames(py::module_& module) { module.def("calling_lines", &calling_lines); }

}  // namespace pystate::python
