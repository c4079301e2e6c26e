// The parts of the driver and of NVIDIA's libraries that the emulator refuses.

#define REFUSED(name, status) \
  extern "C" int name() { return status; }

// These end a dry run at once, instead of after a slow compilation or start-up.
REFUSED(nvrtcCreateProgram, 11)  // NVRTC_ERROR_INTERNAL_ERROR
REFUSED(cublasCreate_v2, 1)      // CUBLAS_STATUS_NOT_INITIALIZED
REFUSED(cublasLtCreate, 1)
REFUSED(cusolverDnCreate, 1)

// torch's libcaffe2_nvrtc binds all of these names when it loads.
#define NOT_SUPPORTED(name) REFUSED(name, 801)
NOT_SUPPORTED(cuCtxSetCurrent)
NOT_SUPPORTED(cuDeviceGet)
NOT_SUPPORTED(cuDeviceGetAttribute)
NOT_SUPPORTED(cuDevicePrimaryCtxRetain)
NOT_SUPPORTED(cuFuncGetAttribute)
NOT_SUPPORTED(cuFuncSetAttribute)
NOT_SUPPORTED(cuFuncSetCacheConfig)
NOT_SUPPORTED(cuLaunchCooperativeKernel)
NOT_SUPPORTED(cuLaunchKernel)
NOT_SUPPORTED(cuLinkAddData_v2)
NOT_SUPPORTED(cuLinkComplete)
NOT_SUPPORTED(cuLinkCreate_v2)
NOT_SUPPORTED(cuModuleGetFunction)
NOT_SUPPORTED(cuModuleLoad)
NOT_SUPPORTED(cuModuleLoadData)
NOT_SUPPORTED(cuModuleLoadDataEx)
NOT_SUPPORTED(cuModuleUnload)
NOT_SUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
NOT_SUPPORTED(cuPointerGetAttribute)
NOT_SUPPORTED(cuTensorMapEncodeTiled)

extern "C" int cuGetErrorString(int, const char** text) {
  *text = "not in cudasim";
  return 0;
}
