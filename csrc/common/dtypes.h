// Scalar conversions of the element types. Those are plain storage, declared in
// codegen/families/dtypes.py, so that no backend pays for another's headers.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernelcut_declared.h"

namespace kernelcut {

template <class T>
inline constexpr bool kIsFp8 = is_fp8(T::kType);

template <class T>
inline constexpr bool kIsQuantised = is_quantised(T::kType);
template <class T>
inline constexpr bool kIsNvfp4 = T::kType == DType::kNVFP4;

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLargestFloat = 0x1.fffffep127f;
inline constexpr float kNaN = __builtin_nanf("");
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

KC_INLINE float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

KC_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// Exact scalar conversions. Inner loops use their backend's vector forms.
KC_INLINE float to_float(FP32 x) { return x.value; }

KC_INLINE float to_float(BF16 x) { return float_from_bits(uint32_t{x.bits} << 16); }

KC_INLINE float to_float(FP16 x) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
#elif defined(__SYCL_DEVICE_ONLY__)
  return __builtin_bit_cast(_Float16, x.bits);
#else
  // Masks in place of branches, so that a loop of these is vectorised.
  const int32_t magnitude = x.bits & 0x7fff, is_subnormal = -(magnitude < 0x400);
  const uint32_t normal = (magnitude << 13) + 0x38000000 + (-(magnitude >= 0x7c00) & 0x38000000);
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24f);
  return float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                         (x.bits & 0x8000u) << 16);
#endif
}

KC_INLINE float to_float(INT8 x) { return static_cast<int8_t>(x.bits); }

KC_INLINE float to_float(E5M2 x) { return to_float(FP16{static_cast<uint16_t>(x.bits << 8)}); }

KC_INLINE float to_float(E4M3 x) {
  const uint32_t magnitude = x.bits & 0x7fu;
  const uint32_t half = magnitude == 0x7fu ? 0x7e00u : magnitude << 7;
  return 256.0f * to_float(FP16{static_cast<uint16_t>((x.bits & 0x80u) << 8 | half)});
}

}  // namespace kernelcut
