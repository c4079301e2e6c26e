#pragma once

#include <vector>

#include "python/bindings.h"

namespace pystate::python {

// Returns the *outline* of `tree`: a copy of its nested tuples, lists and mappings, made of plain
// tuples, lists and dicts. Each tensor is appended to `tensors` and replaced by its index there; a
// repeated tensor usually shares one index (see kSearchedTensors). None is kept. Any other leaf,
// and any container that contains itself, becomes Ellipsis. So the outline keeps no leaf alive.
py::object outline(py::handle tree, std::vector<py::object>& tensors);

}  // namespace pystate::python
