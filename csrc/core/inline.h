#pragma once

// Marks arithmetic that the CPU and CUDA back ends share. Inlining is forced because these
// functions are also compiled with AVX-512 flags, and the linker could otherwise pick an AVX-512
// copy for callers that must run on any CPU.
#ifdef __CUDACC__
#define PYSTATE_INLINE __host__ __device__ __forceinline__
#else
#define PYSTATE_INLINE inline __attribute__((always_inline))
#endif
