# Defines pystate_cpu: the shared core and the CPU kernels. The native tests include this too.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(PYSTATE_WERROR "Treat warnings as errors" OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${PYSTATE_WERROR}>>:-Werror>")

cmake_path(SET PYSTATE_CSRC NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../csrc")
file(GLOB cpu_sources CONFIGURE_DEPENDS "${PYSTATE_CSRC}/core/*.cpp" "${PYSTATE_CSRC}/cpu/*.cpp")
file(GLOB simd_sources CONFIGURE_DEPENDS "${PYSTATE_CSRC}/cpu/*_simd.cpp")
list(REMOVE_ITEM cpu_sources ${simd_sources})

add_library(pystate_cpu STATIC ${cpu_sources})
target_include_directories(pystate_cpu PUBLIC "${PYSTATE_CSRC}")

function(add_isa name vector_bytes)
  add_library(pystate_${name} OBJECT ${simd_sources})
  target_include_directories(pystate_${name} PRIVATE "${PYSTATE_CSRC}")
  target_compile_definitions(pystate_${name} PRIVATE
    PYSTATE_ISA=${name} PYSTATE_VECTOR_BYTES=${vector_bytes})
  target_compile_options(pystate_${name} PRIVATE ${ARGN})
  target_sources(pystate_cpu PRIVATE $<TARGET_OBJECTS:pystate_${name}>)
endfunction()

add_isa(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_isa(avx2 32 -mavx2 -mfma)
  add_isa(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(pystate_cpu PRIVATE PYSTATE_X86)
endif()

# GCC's libgomp is the runtime that torch's Linux wheels load, so the two share one thread pool.
# Any other would be a second runtime in the process, which fights the first or aborts.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(pystate_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "Only GCC on Linux can share torch's threads: the CPU kernels will use one.")
endif()
