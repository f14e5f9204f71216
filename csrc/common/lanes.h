// Planning is written for lanes that work together. A GPU gives it a warp, and the host one lane.
#pragma once

#include <cstdint>

#include "common/inline.h"

namespace kernelcut {

struct OneLane {
  static constexpr int kWidth = 1;

  KC_INLINE static int index() { return 0; }
  KC_INLINE static int of_lane(int value, int) { return value; }
  KC_INLINE static int sum(int value) { return value; }
  KC_INLINE static int running_sum(int value) { return value; }
  KC_INLINE static int greatest(int value) { return value; }
  KC_INLINE static int least(int value) { return value; }
  KC_INLINE static uint32_t any_bits(uint32_t bits) { return bits; }
  // The first lane whose condition holds, or kWidth.
  KC_INLINE static int first(bool condition) { return !condition; }
};

KC_INLINE constexpr int lesser(int a, int b) { return a < b ? a : b; }
KC_INLINE constexpr int greater(int a, int b) { return a > b ? a : b; }

}  // namespace kernelcut
