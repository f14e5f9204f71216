// A float as each element type: the nearest value, and the even one of a tie. NaN stays NaN.
// The FP8 types and int8 saturate, and the others overflow to infinity. In int8, NaN is 0.
#pragma once

#include "common/dtypes.h"

namespace kernelcut {

// `largest` is the code that every greater magnitude gets.
template <int kExponentBits, int kMantissaBits>
KC_INLINE uint32_t narrowed(float value, int32_t largest) {
  constexpr int kSignBit = kExponentBits + kMantissaBits, kDropped = 23 - kMantissaBits;
  constexpr int32_t kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
  constexpr int32_t kSmallestNormal = kRebias + (1 << 23);
  // Adding this float leaves a multiple of the subnormals' spacing in the low bits.
  constexpr int32_t kSubnormalAnchor = kSmallestNormal + (kDropped << 23);

  const int32_t magnitude = bits_of(value) & 0x7fffffff;
  const int32_t subnormal =
      bits_of(float_from_bits(magnitude) + float_from_bits(kSubnormalAnchor)) - kSubnormalAnchor;
  const int32_t normal =
      (magnitude - kRebias + (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  // Masks in place of branches, so that a loop of these is vectorised.
  const int32_t is_subnormal = -(magnitude < kSmallestNormal);
  const int32_t nearest = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  const int32_t bounded = nearest < largest ? nearest : largest;
  const int32_t nan = -(magnitude > 0x7f800000) & ((1 << kSignBit) - 1);
  return bounded | nan | bits_of(value) >> 31 << kSignBit;
}

KC_INLINE FP32 from_float(FP32, float value) { return {value}; }

KC_INLINE BF16 from_float(BF16 result, float value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const uint32_t bits = bits_of(value);
  result.bits = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
#endif
  return result;
}

KC_INLINE FP16 from_float(FP16 result, float value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  result.bits = narrowed<5, 10>(value, 0x7c00);
#endif
  return result;
}

KC_INLINE INT8 from_float(INT8, float value) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float bounded = value > 127 ? 127 : value < -128 ? -128 : value == value ? value : 0;
  return {static_cast<uint8_t>(bits_of(bounded + kRounder))};
}

KC_INLINE E4M3 from_float(E4M3, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t twice;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(twice) : "f"(value));
  return {static_cast<uint8_t>(twice)};
#else
  return {static_cast<uint8_t>(narrowed<4, 3>(value, 0x7e))};
#endif
}

KC_INLINE E5M2 from_float(E5M2, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t twice;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(twice) : "f"(value));
  return {static_cast<uint8_t>(twice)};
#else
  return {static_cast<uint8_t>(narrowed<5, 2>(value, 0x7b))};
#endif
}

}  // namespace kernelcut
