// Conversions between packed element types.
#pragma once

#include "cuda/common/ptx.cuh"

namespace kernelcut::cuda {

// The 16-bit type in which T meets a tensor core. FP16 holds every quantised value exactly.
template <class T>
using Widened = std::conditional_t<kIsQuantised<T>, FP16, T>;

template <class T>
KC_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, FP16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Bytes 2 * kHalf and 2 * kHalf + 1 of `four`, as two FP16 values.
template <class From, int kHalf>
KC_DEVICE uint32_t byte_pair_to_fp16(uint32_t four) {
  uint32_t pair = __byte_perm(four, 0, kHalf ? 0x3424 : 0x1404);  // E5M2 is FP16's high byte
  if constexpr (std::is_same_v<From, INT8>) {
    // A byte plus 128 in the low bits of 1024, whose last bit counts one.
    pair = __byte_perm(four ^ 0x80808080u, 0x64, kHalf ? 0x4342 : 0x4140);
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
  } else if constexpr (std::is_same_v<From, E4M3>) {
#if __CUDA_ARCH__ >= 890
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHalf]));
#else
    const uint32_t magnitude = (pair & 0x7f007f00u) >> 1;
    const uint32_t nan = (magnitude + 0x00800080u) & 0x40004000u;  // carries only from all ones
    pair = (pair & 0x80008000u) | magnitude | nan;
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));  // 2^8 mends the bias
#endif
  }
  return pair;
}

// Exact for values that came from a byte, whose low mantissa bits are zero.
KC_DEVICE uint32_t fp16_pair_to_bf16(uint32_t pair) {
  float low, high;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Four bytes as two pairs of a 16-bit type, exactly.
template <class To, class From>
KC_DEVICE uint2 widen(uint32_t four) {
  const uint2 pairs = {byte_pair_to_fp16<From, 0>(four), byte_pair_to_fp16<From, 1>(four)};
  if constexpr (std::is_same_v<To, FP16>) {
    return pairs;
  } else {
    return {fp16_pair_to_bf16(pairs.x), fp16_pair_to_bf16(pairs.y)};
  }
}

// FP8 widens to FP16 in a quarter of the instructions that BF16 takes, so BF16 queries become
// FP16. A power of two brings the row's largest element to 2^14, which keeps all others exact
// down to 2^-31 of it.
class RowInFp16 {
 public:
  // Four lanes hold the row, and each measures all its pairs before any is converted.
  KC_DEVICE void measure(uint32_t pair) {
    largest_ = fmaxf(largest_, fmaxf(fabsf(low(pair)), fabsf(high(pair))));
  }

  // Returns what one will stand for.
  KC_DEVICE float settle() {
    const uint32_t unit = (__float_as_uint(max_over_lanes<4>(largest_)) & 0x7f800000u) - (14 << 23);
    inverse_ = __uint_as_float((254 << 23) - unit);
    return __uint_as_float(unit);
  }

  KC_DEVICE uint32_t convert(uint32_t pair) const {
    return pack<FP16>(inverse_ * low(pair), inverse_ * high(pair));
  }

 private:
  KC_DEVICE static float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  KC_DEVICE static float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }

  float largest_ = 0x1p-64f, inverse_;
};

}  // namespace kernelcut::cuda
