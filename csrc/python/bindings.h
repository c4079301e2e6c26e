#pragma once

#include <pybind11/pybind11.h>

namespace pystate::python {

namespace py = pybind11;

// Reacquiring the GIL can take a whole switch interval, so work on fewer bytes than this keeps it.
constexpr int64_t kBytesWorthReleasingGil = 1 << 20;

void bind_attributes(py::module_& module);
void bind_build_info(py::module_& module);
void bind_copy(py::module_& module);
void bind_frames(py::module_& module);
void bind_norms(py::module_& module);
void bind_checksums(py::module_& module);
void bind_scan(py::module_& module);
void bind_scan_log(py::module_& module);
void bind_tape(py::module_& module);
void bind_flat_kernels(py::module_& module);

}  // namespace pystate::python
