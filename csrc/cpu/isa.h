#pragma once

#include <string>
#include <vector>

namespace pystate::cpu {

enum class Isa { Baseline, Avx2, Avx512 };

const char* name_of(Isa isa);

// Returns the instruction sets that are compiled in and that this CPU supports, slowest first.
std::vector<Isa> available_isas();

// Returns the instruction set in use: the fastest available, unless select_isa chose another.
Isa active_isa();

// Makes `name` the active instruction set. Throws std::invalid_argument if it is not available.
void select_isa(const std::string& name);

}  // namespace pystate::cpu

// Selects the version of a `*_simd.cpp` function that was compiled for the active instruction set.
#ifdef PYSTATE_X86
#define PYSTATE_FOR_ACTIVE_ISA(function)          \
  (active_isa() == Isa::Avx512 ? avx512::function \
   : active_isa() == Isa::Avx2 ? avx2::function   \
                               : baseline::function)
#else
#define PYSTATE_FOR_ACTIVE_ISA(function) baseline::function
#endif
