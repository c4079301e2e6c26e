#pragma once

#include <cstddef>
#include <cstdint>

namespace pystate {

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda };
  Kind kind = Kind::Cpu;
  int index = 0;

  bool is_cuda() const { return kind == Kind::Cuda; }
  bool operator==(const Device& other) const { return kind == other.kind && index == other.index; }
};

// A non-owning view of a tensor. `shape` and `strides` point into the tensor itself.
struct TensorView {
  std::byte* data = nullptr;
  int itemsize = 0;
  int ndim = 0;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;  // in elements

  int64_t numel() const {
    // The product is unsigned because the other sizes of an empty tensor may overflow it.
    uint64_t product = 1;
    for (int d = 0; d < ndim; ++d) product *= uint64_t(shape[d]);
    return int64_t(product);
  }
};

}  // namespace pystate
