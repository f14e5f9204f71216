// A prefix sum over a block's threads.
#pragma once

#include "cuda/common/ptx.cuh"

namespace kernelcut::cuda {

// Lives in shared memory.
template <class T, int kWarps>
class BlockSum {
 public:
  struct Sums {
    T before, total;
  };

  // Every thread calls it, and it is a barrier.
  KC_DEVICE Sums operator()(T value) {
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const T in_warp = inclusive_sum(value);
    if (lane == 31) warp_totals_[warp] = in_warp;
    __syncthreads();
    const T of_warp = lane < kWarps ? warp_totals_[lane] : 0;
    __syncthreads();
    const T of_warps = inclusive_sum(of_warp);
    return {__shfl_sync(kAllLanes, of_warps - of_warp, warp) + in_warp - value,
            __shfl_sync(kAllLanes, of_warps, 31)};
  }

 private:
  T warp_totals_[kWarps];
};

}  // namespace kernelcut::cuda
