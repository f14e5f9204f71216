// RMSNorm with FP8 output, a row at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "params.h"

namespace rmsnorm::cpu {

using float16 = _Float16;
using float32 = float;

// Rounds to the nearest, and saturates.
template <Fp8 kFormat>
uint8_t to_fp8(float value) {
  constexpr bool kE4M3 = kFormat == Fp8::e4m3;
  constexpr int kMantissa = kE4M3 ? 3 : 2, kLowestExponent = kE4M3 ? -6 : -14;
  if (std::isnan(value)) return 0x7f;
  const float magnitude = std::min(std::fabs(value), kE4M3 ? 448.0f : 57344.0f);
  const int exponent = std::max(std::ilogb(magnitude), kLowestExponent);
  const int steps = std::lrint(std::ldexp(magnitude, kMantissa - exponent));
  return std::signbit(value) << 7 | (((exponent - kLowestExponent) << kMantissa) + steps);
}

template <class T, Fp8 kFormat, int kWidth>
void run(const Params& p) {
  const T* weight = static_cast<const T*>(p.weight);
  for (size_t start = 0; start < p.rows * p.width; start += p.width) {
    float row[kWidth];
    std::copy_n(static_cast<const T*>(p.x) + start, p.width, row);
    float squares = 0;
    for (int i = 0; i < p.width; ++i) squares += row[i] * row[i];
    const float scale = 1 / std::sqrt(squares / p.width + kEpsilon);
    uint8_t* out = static_cast<uint8_t*>(p.out) + start;
    for (int i = 0; i < p.width; ++i) out[i] = to_fp8<kFormat>(row[i] * scale * float(weight[i]));
  }
}

}  // namespace rmsnorm::cpu
