// Masks often hold their dtype's lowest number, which overflows when it is turned to base 2.
#pragma once

#include "common/dtypes.h"

namespace kernelcut {

// Below kKnee, a logit in base 2 follows its bias on a flatter line. That keeps such logits finite
// and in order, which is all that their weights depend on, and it can be undone for the LSE.
struct LowLogits {
  static constexpr float kOffset = 0x1p126f;
  static constexpr float kKnee = -kOffset / (kLog2E - 0.5f) * kLog2E;  // where the lines cross

  // A logit is the greater of this and the bias in base 2.
  KC_INLINE static float of_bias(float bias) { return 0.5f * bias - kOffset; }

  KC_INLINE static bool holds(float logit) { return logit < kKnee && logit != -kInfinity; }

  KC_INLINE static float in_base_e(float logit) {
    const float bias = 2.0f * (logit + kOffset);
    return bias < -kLargestFloat ? -kLargestFloat : bias;
  }
};

}  // namespace kernelcut
