#pragma once

#include "python/bindings.h"

namespace pystate::python {

// Returns the innermost running line outside torch and pystate, and the innermost in the user's own
// code, each as (file, number) or (None, None). `owners[file]` is 0 for a file of torch or pystate,
// 1 for one of another library, and 2 for one of the user's.
py::tuple calling_lines(py::handle owners);

}  // namespace pystate::python
