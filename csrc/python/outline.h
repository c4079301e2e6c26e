#pragma once

#include <vector>

#include "python/bindings.h"

namespace pystate::python {

// Copies a nesting of tuples, lists and mappings as plain ones, and moves its tensors out: each is
// added to `tensors` once, and its place there stands in for it. None stays, and any other leaf
// becomes Ellipsis, as does a container inside itself. So the copy keeps no value alive.
py::object outline(py::handle tree, std::vector<py::object>& tensors);

}  // namespace pystate::python
