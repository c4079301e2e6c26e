#include "python/scan.h"

#include "python/torch_bridge.h"

namespace pystate::python {
namespace {

PyTypeObject* scan_type = nullptr;

PyObject* number(const Magnitude& magnitude) {
  return magnitude.is_integer ? PyLong_FromUnsignedLongLong(magnitude.integer)
                              : PyFloat_FromDouble(magnitude.real);
}

py::object try_scan(py::handle object) {
  const auto tensor = torch::borrow(object);
  if (!tensor || !tensor->dtype || tensor->device.is_cuda()) return py::none();
  const ScanPlan plan = plan_scan(tensor->view, *tensor->dtype);
  Tally tally{};
  reduce_on_cpu(cpu::scan, &plan, &tally, 1);
  return make_scan(tally, {plan, tensor->negated});
}

}  // namespace

// Fills the named tuple directly, because calling its class would cost more than a small scan.
py::object make_scan(const Tally& tally, const ScanSubject& subject) {
  constexpr int kFields = 9;
  auto scan = py::reinterpret_steal<py::object>(scan_type->tp_alloc(scan_type, kFields));
  if (!scan) throw py::error_already_set();
  const ScanResult result = interpret(tally, subject);
  PyObject* const fields[kFields] = {
      number(result.abs_min),
      number(result.abs_max),
      number(result.min_nonzero),
      number(result.max_finite),
      PyLong_FromLongLong(result.nan_count),
      PyLong_FromLongLong(result.posinf_count),
      PyLong_FromLongLong(result.neginf_count),
      PyLong_FromLongLong(result.numel),
      PyBool_FromLong(tally.nonfinite == 0),
  };
  for (int i = 0; i < kFields; ++i) PyTuple_SET_ITEM(scan.ptr(), i, fields[i]);
  if (PyErr_Occurred()) throw py::error_already_set();
  return scan;
}

void bind_scan(py::module_& module) {
  py::object type = py::module_::import("pystate.kernels._result").attr("Scan");
  scan_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());

  module.def("try_scan", &try_scan);
  module.def("has_storage", &torch::has_storage);
  module.def("can_scan", [](py::handle object) {
    const auto tensor = torch::borrow(object);
    return tensor && tensor->dtype;
  });
}

}  // namespace pystate::python
