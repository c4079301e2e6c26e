# Defines `shim`, on which a host compiler builds CUDA sources. Whoever links it supplies the device.
add_library(shim STATIC "${CMAKE_CURRENT_LIST_DIR}/scheduler.cpp")
target_include_directories(shim PUBLIC "${CMAKE_CURRENT_LIST_DIR}")

function(build_for_host)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX
    COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing")
endfunction()
