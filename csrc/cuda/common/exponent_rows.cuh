// FP8 values under descales that are powers of two, as BF16, which holds their products exactly.
#pragma once

#include "cuda/common/convert.cuh"

namespace kernelcut::cuda {

// A group's descale, twice.
KC_DEVICE uint32_t descale_pair(uint2 exponents, int group) {
  return (__byte_perm(exponents.x, exponents.y, 0x0101 * group) & 0x00ff00ffu) << 7;
}

// Values 0 and 2 take the first of the two descales, and 1 and 3 the second.
KC_DEVICE uint2 descaled(uint32_t four, uint32_t descales) {
  uint2 pairs = widen<BF16, E4M3>(four);
  asm("fma.rn.bf16x2 %0, %0, %2, %3; fma.rn.bf16x2 %1, %1, %2, %3;"
      : "+r"(pairs.x), "+r"(pairs.y)
      : "r"(descales), "r"(0x80008000u));
  return pairs;
}

}  // namespace kernelcut::cuda
