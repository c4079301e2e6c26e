// The fast paths of stats, difference and sketch, which take flat tensors. pystate.kernels
// documents them.
#include "cpu/difference.h"
#include "cpu/sketch.h"
#include "cpu/stats.h"
#include "python/bindings.h"
#include "python/torch_bridge.h"

#ifdef PYSTATE_CUDA
#include "cuda/difference.h"
#include "cuda/sketch.h"
#include "cuda/stats.h"
#define PYSTATE_ON_CUDA(kernel) cuda::kernel
#else
#define PYSTATE_ON_CUDA(kernel) nullptr
#endif

namespace pystate::python {
namespace {

torch::Tensor borrow_flat(py::handle object) {
  const auto tensor = torch::borrow(object);
  const bool flat = tensor && tensor->dtype >= DType::Float16 && !tensor->negated &&
                    tensor->view.ndim == 1 &&
                    (tensor->view.strides[0] == 1 || tensor->view.shape[0] <= 1);
  if (!flat) throw py::value_error("it takes flat, contiguous tensors of 16 to 64 bit floats");
  return *tensor;
}

torch::Tensor borrow_beside(py::handle object, const torch::Tensor& first) {
  const torch::Tensor second = borrow_flat(object);
  if (!(second.device == first.device) || second.view.shape[0] != first.view.shape[0]) {
    throw py::value_error("the two tensors must have one device and one length");
  }
  return second;
}

// Runs a kernel and writes its results to `partials`, a flat float64 tensor. The CPU writes one
// result. A GPU writes as many partial results as fit, and the caller merges them.
template <class Result, class Job, class OnCuda>
void reduce(Result (*on_cpu)(const Job&, int), [[maybe_unused]] OnCuda on_cuda, const Job& job,
            const torch::Tensor& input, py::handle partials) {
  const torch::Tensor out = borrow_flat(partials);
  const int64_t count = out.view.shape[0] / int64_t{sizeof(Result) / sizeof(double)};
  if (out.dtype != DType::Float64 || !(out.device == input.device) || count == 0) {
    throw py::value_error("the results need a float64 tensor on the same device");
  }
  Result* const results = reinterpret_cast<Result*>(out.view.data);
  if (input.device.is_cuda()) {
#ifdef PYSTATE_CUDA
    const torch::DeviceGuard guard(input.device);
    return on_cuda(job, results, unsigned(count), torch::current_stream(input.device));
#else
    throw std::runtime_error("pystate was built without CUDA");
#endif
  }
  const int threads = torch::thread_count();
  std::optional<py::gil_scoped_release> released;
  if (job.count * input.view.itemsize >= kBytesWorthReleasingGil) released.emplace();
  *results = on_cpu(job, threads);
}

void stats(py::handle object, py::handle earlier, py::handle partials, double low, double high,
           double rtol, double atol) {
  const torch::Tensor x = borrow_flat(object);
  StatsJob job{x.view.data, nullptr, x.view.shape[0], *x.dtype, low, high, rtol, atol};
  if (!earlier.is_none()) {
    const torch::Tensor previous = borrow_beside(earlier, x);
    if (previous.dtype != x.dtype) throw py::value_error("the two tensors must have one dtype");
    job.previous = previous.view.data;
  }
  reduce(cpu::stats, PYSTATE_ON_CUDA(stats), job, x, partials);
}

void difference(py::handle first, py::handle second, py::handle partials) {
  const torch::Tensor reference = borrow_flat(first), candidate = borrow_beside(second, reference);
  const DifferenceJob job{reference.view.data, candidate.view.data, *reference.dtype,
                          *candidate.dtype, reference.view.shape[0]};
  reduce(cpu::difference, PYSTATE_ON_CUDA(difference), job, reference, partials);
}

void sketch(py::handle object, py::handle partials) {
  const torch::Tensor x = borrow_flat(object);
  const SketchJob job{x.view.data, *x.dtype, x.view.shape[0]};
  reduce(cpu::sketch, PYSTATE_ON_CUDA(sketch), job, x, partials);
}

}  // namespace

void bind_flat_kernels(py::module_& module) {
  module.def("stats", &stats);
  module.def("difference", &difference);
  module.def("sketch", &sketch);
}

}  // namespace pystate::python
