// Compiles only if our declarations match torch's own header.
#include <ATen/dlpack.h>

#include <cstddef>

#include "python/dlpack_abi.h"

using namespace pystate::dlpack;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))

static_assert(sizeof(Tensor) == sizeof(DLTensor));
SAME_FIELD(Tensor, data, DLTensor, data);
SAME_FIELD(Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(Tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(Tensor, ndim, DLTensor, ndim);
SAME_FIELD(Tensor, dtype.code, DLTensor, dtype.code);
SAME_FIELD(Tensor, dtype.bits, DLTensor, dtype.bits);
SAME_FIELD(Tensor, dtype.lanes, DLTensor, dtype.lanes);
SAME_FIELD(Tensor, shape, DLTensor, shape);
SAME_FIELD(Tensor, strides, DLTensor, strides);
SAME_FIELD(Tensor, byte_offset, DLTensor, byte_offset);

SAME_FIELD(ExchangeApi, major_version, DLPackExchangeAPI, header.version.major);
SAME_FIELD(ExchangeApi, older, DLPackExchangeAPI, header.prev_api);
SAME_FIELD(ExchangeApi, view_of, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream);

constexpr bool same(int ours, int theirs) { return ours == theirs; }

static_assert(same(kMajorVersion, DLPACK_MAJOR_VERSION));
static_assert(same(kCpu, kDLCPU) && same(kCuda, kDLCUDA) && same(kExtension, kDLExtDev));
static_assert(same(kInt, kDLInt) && same(kUInt, kDLUInt) && same(kBool, kDLBool));
static_assert(same(kFloat, kDLFloat) && same(kBFloat, kDLBfloat));
static_assert(same(kFloat8E4M3FN, kDLFloat8_e4m3fn) && same(kFloat8E4M3FNUZ, kDLFloat8_e4m3fnuz));
static_assert(same(kFloat8E5M2, kDLFloat8_e5m2) && same(kFloat8E5M2FNUZ, kDLFloat8_e5m2fnuz));
static_assert(same(kFloat8E8M0FNU, kDLFloat8_e8m0fnu));
