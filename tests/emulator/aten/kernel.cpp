// Replaces aten's CUDA kernels. Each call runs twice:
//   1. torch's own CUDA code, dry. Its checks, allocations, waits and generator offsets are real.
//   2. The CPU kernel on the same bytes, for the values.
// This is C++ so that no mode, profiler or tracer in Python can see it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>

#include "on_cpu.h"

extern "C" void cudasim_device_assert();

namespace sim {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

bool mentions(const c10::Error& error, std::initializer_list<const char*> phrases) {
  return std::ranges::any_of(
      phrases, [&](const char* phrase) { return error.msg().find(phrase) != std::string::npos; });
}

// A GPU's kernel would assert on these, and the host would hear of it only later.
bool is_assert(const c10::Error& error) {
  return std::getenv("CUDASIM_ASSERTS") &&
         mentions(error, {"index out of range", "out of bounds", "between 0 and 1"});
}

// One call of an operation.
struct Call {
  const c10::OperatorHandle& op;
  Stack arguments;
  std::vector<Tensor> read = {}, written = {};

  Call(const c10::OperatorHandle& op, Stack arguments) : op(op), arguments(std::move(arguments)) {
    for (size_t i = 0; i < this->arguments.size(); ++i) {
      const c10::AliasInfo* const alias = op.schema().arguments()[i].alias_info();
      for (Tensor& tensor : tensors_in(this->arguments[i])) {
        (alias && alias->isWrite() ? written : read).push_back(std::move(tensor));
      }
    }
  }

  const char* name() const { return op.schema().name().c_str(); }

  at::Device device() const {
    for (const auto* tensors : {&written, &read}) {
      const auto found = std::ranges::find_if(*tensors, &Tensor::is_cuda);
      if (found != tensors->end()) return found->device();
    }
    for (const IValue& argument : arguments) {
      if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice();
    }
    return at::Device(at::kCUDA, c10::cuda::current_device());
  }

  // torch's own check is exact, but it is reached only in a dry run that gets far enough.
  void check_devices() const {
    if (op.schema().name().starts_with("aten::_foreach")) return;
    for (const auto* tensors : {&written, &read}) {
      for (const Tensor& tensor : *tensors) {
        TORCH_CHECK(tensor.is_cuda() ? tensor.device() == device() : tensor.dim() == 0,
                    "Expected all tensors to be on the same device, but found ", device(), " and ",
                    tensor.device(), " in ", name());
      }
    }
  }

  void note(const Tensor& tensor, Access access) const {
    if (!tensor.is_cuda() || !tensor.numel() || !tensor.storage().data()) return;
    // The gaps of a strided view may belong to another stream.
    const size_t bytes = tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : 1;
    const Stream stream = c10::cuda::getCurrentCUDAStream(tensor.get_device()).stream();
    const auto work = [=, address = tensor.const_data_ptr(), who = name()] {
      touch(stream, address, bytes, access, who);
    };
    is_capturing(stream) ? capture(stream, work) : work();
  }
};

// The state of the CUDA generator decides the values, and each draw advances it.
class Draw {
 public:
  explicit Draw(const Call& call) {
    const auto given = std::ranges::find_if(call.arguments, &IValue::isGenerator);
    generator_ = given != call.arguments.end()
                     ? given->toGenerator()
                     : at::globalContext().defaultGenerator(call.device());
    TORCH_CHECK(generator_.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    offset_ = generator_.get_offset();
  }

  // Call this after the dry run, which may or may not have advanced the generator.
  at::Generator on_cpu() {
    if (generator_.get_offset() == offset_) generator_.set_offset(offset_ + 4);
    // The CPU's generator uses only the low 32 bits of its seed.
    const uint64_t state = generator_.current_seed() * 1000003 + offset_;
    return at::detail::createCPUGenerator(state * 0x9e3779b97f4a7c15 >> 32);
  }

 private:
  at::Generator generator_;
  uint64_t offset_;
};

// Copies `values` to the device. `allocated` is the dry run's result, with the real kernel's
// strides.
Tensor to_device(const Tensor& values, Tensor allocated, at::Device device) {
  if (!allocated.defined() || !allocated.is_cuda() || allocated.sizes() != values.sizes() ||
      allocated.dtype() != values.dtype()) {
    const Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
    allocated = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device));
  }
  Twins().of(allocated).copy_(values);
  return allocated;
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction original, bool runs_dry)
      : original_(std::move(original)), runs_dry_(runs_dry) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const Call call(op, Stack(stack->end() - count, stack->end()));
    // A copy between devices is a memcpy, which the runtime emulates.
    const bool is_transfer =
        op.schema().name() == "aten::copy_" && call.written[0].device() != call.read[0].device();
    if (is_dry_run || is_transfer) return original_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, count);

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::cuda::CUDAGuard on_device(call.device());
    const Stream stream = c10::cuda::getCurrentCUDAStream().stream();
    const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
    std::optional<Draw> draw;
    if (is_random && !is_capturing(stream)) draw.emplace(call);
    count_operation();
    const Stack allocated = run_dry(call, keys);
    std::optional<at::Generator> generator;
    if (is_random) generator = draw ? draw->on_cpu() : at::detail::createCPUGenerator();

    Twins twins;
    Stack on_cpu;
    for (const IValue& argument : call.arguments) {
      on_cpu.push_back(argument.isDevice()
                           ? IValue(at::Device(at::kCPU))
                           : map_tensors(argument, [&](const Tensor& t) { return twins.of(t); }));
    }
    for (const Tensor& tensor : call.read) call.note(tensor, Access::Read);
    Stack values = on_cpu;
    {
      // A capture runs the kernel only to learn the shapes of its results, so its writes are
      // undone.
      std::vector<Tensor> before;
      if (is_capturing(stream)) {
        for (const Tensor& tensor : call.written) before.push_back(twins.of(tensor).clone());
      }
      try {
        run_on_cpu(op, values, generator);
      } catch (const c10::Error& error) {
        if (!is_assert(error) || allocated.size() != op.schema().returns().size()) throw;
        cudasim_device_assert();
        stack->insert(stack->end(), allocated.begin(), allocated.end());
        return;
      }
      for (size_t i = 0; i < before.size(); ++i) {
        const Tensor twin = twins.of(call.written[i]);
        if (twin.sizes() == before[i].sizes()) twin.copy_(before[i]);
      }
    }
    twins.pass_on_resizes();
    for (const Tensor& tensor : call.written) call.note(tensor, Access::Write);

    const std::vector<Tensor> targets = push_results(call, twins, values, allocated, *stack);
    if (is_capturing(stream)) {
      capture(stream, [op, on_cpu, generator, targets] { replay(op, on_cpu, generator, targets); });
    }
  }

 private:
  // Returns the results without their values, or nothing if torch's code could not finish.
  Stack run_dry(const Call& call, c10::DispatchKeySet keys) {
    if (runs_dry_ && std::ranges::all_of(call.written, &Tensor::is_cuda)) {
      is_dry_run = true;
      const auto end = c10::make_scope_exit([] { is_dry_run = false; });
      try {
        Stack stack = call.arguments;
        original_.callBoxed(call.op, keys, &stack);
        return stack;
      } catch (const c10::OutOfMemoryError&) {
        throw;
      } catch (const c10::Error& error) {
        // A GPU would raise these too. Other errors come of the values that a dry run lacks.
        if (mentions(error, {"same device", "device type", "not implemented for",
                             "synchronizing CUDA", "captur", "deterministic"})) {
          throw;
        }
        if (std::getenv("CUDASIM_VERBOSE")) {
          std::fprintf(stderr, "cudasim: dry run of %s: %.200s\n", call.name(),
                       error.msg().c_str());
        }
        const bool needs_library = mentions(
            error, {"CUBLAS", "NVRTC", "cusolver", "CUDA error", "CUDA driver", "cuFFT", "cuDNN"});
        if (!needs_library) return {};
        runs_dry_ = false;
      }
    }
    call.check_devices();
    return {};
  }

  // Pushes the results as CUDA tensors. Returns the twin of each, or an undefined tensor for a
  // result that is an argument.
  static std::vector<Tensor> push_results(const Call& call, const Twins& twins, const Stack& values,
                                          const Stack& allocated, Stack& stack) {
    std::vector<Tensor> targets;
    for (size_t i = 0; i < values.size(); ++i) {
      const std::vector<Tensor> spare = tensors_in(i < allocated.size() ? allocated[i] : IValue());
      size_t next = 0;
      stack.push_back(map_tensors(values[i], [&](const Tensor& on_cpu) {
        const size_t place = next++;
        Tensor& target = targets.emplace_back();
        if (call.op.schema().returns()[i].alias_info()) {
          if (const Tensor original = twins.original_of(on_cpu); original.defined())
            return original;
        }
        const Tensor result =
            to_device(on_cpu, place < spare.size() ? spare[place] : Tensor(), call.device());
        target = Twins().of(result);
        call.note(result, Access::Write);
        return result;
      }));
    }
    return targets;
  }

  static void replay(const c10::OperatorHandle& op, Stack stack,
                     const std::optional<at::Generator>& generator,
                     const std::vector<Tensor>& targets) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    run_on_cpu(op, stack, generator);
    auto target = targets.begin();
    for (const IValue& result : stack) {
      for (const Tensor& values : tensors_in(result)) {
        if (target->defined()) target->copy_(values);
        ++target;
      }
    }
  }

  const c10::SafeKernelFunction original_;
  std::atomic<bool> runs_dry_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace sim

extern "C" void cudasim_replace(const char* name, const char* overload, bool runs_dry) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  sim::IgnoreWarnings handler;  // torch warns that a kernel is being overridden.
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto kernel = std::make_unique<sim::Kernel>(
      op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA), runs_dry);
  library.impl(c10::toString(op.operator_name()).c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}
