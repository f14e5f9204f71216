// A warp, as the lanes of common/lanes.h.
#pragma once

#include "cuda/common/ptx.cuh"

namespace kernelcut::cuda {

struct WarpLanes {
  static constexpr int kWidth = 32;

  KC_DEVICE static int index() { return fresh_lane_index(); }
  KC_DEVICE static int of_lane(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
  KC_DEVICE static int sum(int value) { return __reduce_add_sync(kAllLanes, value); }
  KC_DEVICE static int running_sum(int value) { return inclusive_sum(value); }
  KC_DEVICE static int greatest(int value) { return __reduce_max_sync(kAllLanes, value); }
  KC_DEVICE static int least(int value) { return __reduce_min_sync(kAllLanes, value); }
  KC_DEVICE static uint32_t any_bits(uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }
  KC_DEVICE static int first(bool condition) {
    return __clz(__brev(__ballot_sync(kAllLanes, condition)));
  }
};

}  // namespace kernelcut::cuda
