#include "python/bindings.h"
#include "python/torch_bridge.h"

PYBIND11_MODULE(_native, module) {
  using namespace pystate;
  torch::connect();
  python::bind_attributes(module);
  python::bind_build_info(module);
  python::bind_copy(module);
  python::bind_frames(module);
  python::bind_norms(module);
  python::bind_checksums(module);
  python::bind_scan(module);
  python::bind_scan_log(module);
  python::bind_tape(module);
  python::bind_flat_kernels(module);
}
