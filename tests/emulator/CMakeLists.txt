# Driven by ./cudasim: the stand-in runtime, the aten kernels, and pystate's extension on the shim.
cmake_minimum_required(VERSION 3.24)
project(cudasim LANGUAGES CXX)

add_compile_options(-O2 -g1)
include("${CHECKOUT}/cmake/Kernels.cmake")
include("${CHECKOUT}/tests/native/shim/Shim.cmake")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED HINTS "${PYBIND11}/share/cmake/pybind11")
cmake_path(GET TORCH PARENT_PATH packages)
set(cuda_homes "${packages}/nvidia/cu13" ENV CUDA_HOME /usr/local/cuda)
# torch brings the runtime's headers, but not the compiler's that they include.
find_path(cuda_headers crt/host_defines.h HINTS ${cuda_homes} PATH_SUFFIXES include REQUIRED)

# With the driver's soname, torch's dlopen of the driver finds the preloaded library.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(cuda SHARED ${runtime_sources})
target_include_directories(cuda SYSTEM PRIVATE "${cuda_headers}" "${packages}/nvidia/nccl/include")
target_include_directories(cuda INTERFACE runtime)

add_library(cudasim_aten SHARED aten/kernel.cpp)
target_compile_options(cudasim_aten PRIVATE -O1)
target_include_directories(cudasim_aten SYSTEM PRIVATE "${cuda_headers}" "${TORCH}/include")
target_link_directories(cudasim_aten PRIVATE "${TORCH}/lib")
target_link_libraries(cudasim_aten PRIVATE cuda c10 c10_cuda torch_cpu)

set_target_properties(cuda cudasim_aten PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET default)
set_target_properties(cuda PROPERTIES SOVERSION 1)

# Each variant of the extension gets a folder of its own, where python/sitecustomize.py finds it.
file(GLOB binding_sources CONFIGURE_DEPENDS "${PYSTATE_CSRC}/python/*.cpp")
function(add_extension variant)
  pybind11_add_module(${variant} NO_EXTRAS EXCLUDE_FROM_ALL ${binding_sources} ${ARGN})
  set_target_properties(${variant} PROPERTIES
    OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${variant} SKIP_BUILD_RPATH ON)
  target_link_libraries(${variant} PRIVATE pystate_cpu)
  target_compile_definitions(${variant} PRIVATE PYSTATE_COMPILER="cudasim")
  add_dependencies(${variant} cudasim_aten)
endfunction()

file(GLOB cuda_sources CONFIGURE_DEPENDS "${PYSTATE_CSRC}/cuda/*.cu")
build_for_host(${cuda_sources})
add_extension(with_kernels ${cuda_sources} shim_device.cpp)
target_link_libraries(with_kernels PRIVATE shim cuda)
target_compile_definitions(with_kernels PRIVATE PYSTATE_CUDA PYSTATE_CUDA_ARCHITECTURES="80")

add_extension(without_kernels)
