#include "cpu/isa.h"

#include <stdexcept>

namespace pystate::cpu {
namespace {

Isa& selected() {
  static Isa isa = available_isas().back();
  return isa;
}

}  // namespace

const char* name_of(Isa isa) {
  return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "baseline";
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas{Isa::Baseline};
#ifdef PYSTATE_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(Isa::Avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::Avx512);
  }
#endif
  return isas;
}

Isa active_isa() { return selected(); }

void select_isa(const std::string& name) {
  std::string choices;
  for (Isa isa : available_isas()) {
    if (name == name_of(isa)) {
      selected() = isa;
      return;
    }
    choices += std::string(choices.empty() ? "" : ", ") + name_of(isa);
  }
  throw std::invalid_argument("'" + name + "' is not an instruction set of this machine (" +
                              choices + ")");
}

}  // namespace pystate::cpu
