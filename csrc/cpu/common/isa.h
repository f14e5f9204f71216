// The instruction sets that the CPU kernels are compiled for, and the one that runs.
#pragma once

namespace kernelcut::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// The widest one that this processor has and _KERNELCUT_CPU_ISA allows.
Isa active_isa();

#ifndef __x86_64__
namespace baseline {}
namespace avx2 = baseline;
namespace avx512 = baseline;
#endif

}  // namespace kernelcut::cpu

// The active instruction set's copy of a name that for_each_isa.h has defined.
#define KC_FOR_ACTIVE_ISA(...)                        \
  (active_isa() == Isa::kAvx512 ? avx512::__VA_ARGS__ \
   : active_isa() == Isa::kAvx2 ? avx2::__VA_ARGS__   \
                                : baseline::__VA_ARGS__)
