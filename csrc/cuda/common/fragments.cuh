// A tile of scores, as the accumulators of a tensor core hold it.
//
// A warp holds 16 rows. Element 4j + 2r + c of a thread's array is row lane / 4 + 8r and column
// 8j + 2 (lane % 4) + c, under mma.sync and wgmma alike.
#pragma once

#include "cuda/common/ptx.cuh"

namespace kernelcut::cuda {

KC_DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }
KC_DEVICE constexpr int column_of_element(int i) { return i / 4 * 8 + i % 2; }

template <int kCount>
KC_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor[row_of_element(i)];
}

}  // namespace kernelcut::cuda
