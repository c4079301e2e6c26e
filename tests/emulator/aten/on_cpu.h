#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>

#include <optional>
#include <string_view>

#include "twins.h"

namespace sim {

// Runs an operation's CPU kernel, adapted where the CUDA kernel takes or does something else.
// `generator` replaces the CPU's default one, which belongs to the program and to all its threads.
inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       const std::optional<at::Generator>& generator) {
  const std::string_view name = std::string_view(op.schema().name()).substr(sizeof "aten::" - 1);
  const auto& formal = op.schema().arguments();
  for (size_t i = 0; i < formal.size(); ++i) {
    if (formal[i].name() == "generator") stack[i] = generator;
  }
  if (name == "native_dropout" && stack[2].toOptional<bool>().value_or(true)) {
    const at::Tensor input = stack[0].toTensor();  // This operation takes no generator.
    const double kept = 1 - stack[1].toDouble();
    const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept, generator);
    stack = {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
    return;
  }

  std::optional<at::ScalarType> result_dtype;
  const auto widen = [](const at::Tensor& tensor) { return tensor.to(at::kFloat); };
  const bool is_product = name == "mm" || name == "addmm" || name == "bmm" || name == "baddbmm";
  if (is_product && op.schema().overload_name().empty()) {
    // A GPU accumulates in fp32. The CPU's kernels for the narrow types are also very slow.
    const at::ScalarType dtype = stack[0].toTensor().scalar_type();
    const bool are_alike = std::ranges::all_of(stack, [&](const c10::IValue& value) {
      return !value.isTensor() || value.toTensor().scalar_type() == dtype;
    });
    if (are_alike && (dtype == at::kHalf || dtype == at::kBFloat16)) {
      result_dtype = dtype;
      for (c10::IValue& value : stack) value = map_tensors(value, widen);
    }
  } else if ((name == "_softmax" || name == "_log_softmax") && stack[2].toBool()) {
    stack[0] = widen(stack[0].toTensor());  // The CPU refuses `half_to_float`.
    stack[2] = false;
  } else if (name.ends_with("softmax_backward_data")) {
    result_dtype = stack[3].toScalarType();
    stack[3] = stack[0].toTensor().scalar_type();
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (result_dtype) stack[0] = stack[0].toTensor().to(*result_dtype);
}

}  // namespace sim
