#!/usr/bin/env bash
# Cross-compiles the native tests and runs their CPU part. It needs Debian's g++-aarch64-linux-gnu
# and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
out=build/aarch64
mkdir -p $out
for test in scan:baseline copy:cpu stats:baseline norms:baseline checksum:baseline \
  difference:baseline sketch:baseline; do
  kernel=${test%:*}
  aarch64-linux-gnu-g++ -std=c++17 -O2 -fopenmp -fno-strict-aliasing -Wno-psabi -Icsrc -Itests/native/shim \
    -DPYSTATE_ISA=baseline -DPYSTATE_VECTOR_BYTES=16 -o "$out/$kernel" "tests/native/${kernel}_test.cpp" \
    tests/native/{lone_device,shim/scheduler}.cpp csrc/core/*.cpp csrc/cpu/{isa,parallel}.cpp csrc/cpu/"$kernel"*.cpp \
    -x c++ csrc/cuda/{runtime,"$kernel"}.cu
  echo "$kernel: $(qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/$kernel" "${test#*:}" || echo FAILED)" | tee $out/log
  grep --quiet 'all right' $out/log
done
