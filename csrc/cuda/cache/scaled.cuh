// Writes to and gathers from a cache that holds its own descales. A lane takes four values.
#pragma once

#include "common/scaled_cache_token.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kScaledWarps = 4, kScaledWidth = 4, kScaledWarpDims = 32 * kScaledWidth;

KC_INLINE int warps_of_token(const ScaledWriteParams& p) {
  return ceil_div(p.cache.layout.dims(), kScaledWarpDims);
}

template <class Config>
__global__ void __launch_bounds__(32 * kScaledWarps)
    scaled_write_kernel(const __grid_constant__ ScaledWriteParams p) {
  const RowLayout& layout = p.cache.layout;
  const int warps = warps_of_token(p);
  const int token = blockIdx.x / warps * kScaledWarps + threadIdx.x / 32;
  const int column = blockIdx.x % warps * kScaledWarpDims + kScaledWidth * lane_index();
  wait_previous_kernel();
  release_next_kernel();
  if (token >= p.tokens) return;

  const bool has_values = column < layout.dims();
  const int64_t slot = p.slot(token);
  const auto values = new_values<kScaledWidth>(p, token, has_values ? column : 0);
  float largest = largest_magnitude(values, layout.least_maximum);
#pragma unroll 1
  for (int bit = 1; kScaledWidth * bit < layout.group_dims; bit *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
  }
  if (has_values && p.holds(slot)) write_packet(p, slot, column, values, largest);
}

// A warp takes a row.
template <class Config>
__global__ void __launch_bounds__(32 * kScaledWarps)
    scaled_gather_kernel(const __grid_constant__ ScaledGatherParams p) {
  wait_previous_kernel();
  release_next_kernel();
  const int row = blockIdx.x * kScaledWarps + threadIdx.x / 32;
  if (row < p.rows) gather_row<kScaledWidth>(p, row, lane_index(), 32);
}

template <class Config>
void run(const ScaledWriteParams& p, LaunchContext& context) {
  static Kernel kernel(scaled_write_kernel<Config>, 32 * kScaledWarps, 0);
  const int64_t blocks = int64_t{ceil_div(p.tokens, kScaledWarps)} * warps_of_token(p);
  kernel.launch(context, blocks, Start::kEarly, p);
}

template <class Config>
void run(const ScaledGatherParams& p, LaunchContext& context) {
  static Kernel kernel(scaled_gather_kernel<Config>, 32 * kScaledWarps, 0);
  kernel.launch(context, ceil_div(p.rows, kScaledWarps), Start::kEarly, p);
}

}  // namespace kernelcut::cuda
