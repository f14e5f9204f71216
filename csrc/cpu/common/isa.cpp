#include "cpu/common/isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace kernelcut::cpu {
namespace {

Isa widest_supported() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

Isa widest_allowed() {
  const char* setting = std::getenv("_KERNELCUT_CPU_ISA");
  const std::string name = setting ? setting : "";
  if (name == "baseline") return Isa::kBaseline;
  if (name == "avx2") return Isa::kAvx2;
  if (name == "avx512" || name.empty()) return Isa::kAvx512;
  throw std::runtime_error("_KERNELCUT_CPU_ISA must be baseline, avx2 or avx512, got '" + name +
                           "'");
}

}  // namespace

Isa active_isa() {
  static const Isa isa = std::min(widest_supported(), widest_allowed());
  return isa;
}

}  // namespace kernelcut::cpu
