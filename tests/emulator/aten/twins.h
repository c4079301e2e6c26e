#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include <unordered_map>
#include <vector>

#include "sim.h"

namespace sim {

// Returns `value` with `convert` applied to each tensor in it.
template <class Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(convert(value.toTensor())) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// CPU tensors over the memory of CUDA tensors. They alias each other as the originals do, because
// the CPU kernels check for overlap.
class Twins {
 public:
  at::Tensor of(const at::Tensor& original) {
    if (!original.is_cuda()) return original;
    at::Tensor& twin = by_original_[original.unsafeGetTensorImpl()];
    if (twin.defined()) return twin;
    twin = at::detail::make_tensor<c10::TensorImpl>(storage_over(original.storage()),
                                                    c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                    original.dtype());
    twin.unsafeGetTensorImpl()->set_sizes_and_strides(original.sizes(), original.strides(),
                                                      original.storage_offset());
    twin._set_conj(original.is_conj());
    twin._set_neg(original.is_neg());
    pairs_.emplace_back(original, twin);
    return twin;
  }

  // Returns an undefined tensor if `tensor` is not a twin.
  at::Tensor original_of(const at::Tensor& tensor) const {
    for (const auto& [original, twin] : pairs_) {
      if (twin.is_same(tensor)) return original;
    }
    return {};
  }

  // A kernel may resize its `out` argument, which moves the twin to the host's memory.
  void pass_on_resizes() const {
    for (const auto& [original, twin] : pairs_) {
      if (twin.sizes() == original.sizes() && twin.strides() == original.strides() &&
          twin.storage().data() == visible(original.storage().data())) {
        continue;
      }
      const at::Tensor values = twin.clone();
      original.resize_(twin.sizes());
      Twins().of(original).copy_(values);
    }
  }

 private:
  c10::Storage storage_over(const c10::Storage& original) {
    c10::Storage& storage = storages_[original.unsafeGetStorageImpl()];
    if (!storage) {
      storage =
          c10::Storage({}, original.nbytes(), c10::DataPtr(visible(original.data()), at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
    }
    return storage;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
  std::unordered_map<void*, at::Tensor> by_original_;
  std::unordered_map<void*, c10::Storage> storages_;
};

}  // namespace sim
