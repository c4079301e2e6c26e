#pragma once

#include <string>
#include <vector>

namespace pystate::cpu {

enum class Isa { Baseline, Avx2, Avx512 };

const char* name_of(Isa isa);

// Those that were compiled in and that this processor runs, slowest first.
std::vector<Isa> available_isas();

// The fastest one, until select_isa is called.
Isa active_isa();

// Throws std::invalid_argument unless `name` is available.
void select_isa(const std::string& name);

}  // namespace pystate::cpu

// The build of a `*_simd.cpp` function for the active instruction set.
#ifdef PYSTATE_X86
#define PYSTATE_FOR_ACTIVE_ISA(function)          \
  (active_isa() == Isa::Avx512 ? avx512::function \
   : active_isa() == Isa::Avx2 ? avx2::function   \
                               : baseline::function)
#else
#define PYSTATE_FOR_ACTIVE_ISA(function) baseline::function
#endif
