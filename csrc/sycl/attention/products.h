// Products of tiles in local memory, on the vector units.
#pragma once

#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

// The weight of a key that a row does not see. A weight of 0 would not hide a NaN in V.
inline constexpr float kUnseen = -1.0f;

KC_INLINE float widened(float x) { return x; }

template <class T>
KC_INLINE float widened(T x) {
  return to_float(x);
}

// sums[r][c] += left[r][i] * right[i][lane + c * kLanes] for each i below `inner`. All lanes read
// the same element of `left`, and neighbours of `right`.
template <bool kSkipsUnseen, int kRows, int kColumns, class Left, int kLeftStride, int kRightStride>
KC_INLINE void add_product(float (&sums)[kRows][kColumns], const Left (*left)[kLeftStride],
                           const float (*right)[kRightStride], int lane, int inner) {
  // Four sums at a time are what the CPU device has registers for.
  constexpr int kStrip = kRows < 4 ? 4 / kRows : 1;
  KC_UNROLL
  for (int first = 0; first < kColumns; first += kStrip) {
    for (int i = 0; i < inner; ++i) {
      KC_UNROLL
      for (int c = first; c < first + kStrip && c < kColumns; ++c) {
        const float element = right[i][lane + c * kLanes];
        KC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const float factor = widened(left[r][i]);
          const bool skipped = kSkipsUnseen && factor == kUnseen;
          sums[r][c] = sycl::fma(factor, skipped ? 0.0f : element, sums[r][c]);
        }
      }
    }
  }
}

}  // namespace kernelcut::xpu
