// Writes to and gathers from a cache that holds its own descales. A lane takes four values.
#pragma once

#include "common/scaled_cache_token.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kScaledWarps = 4, kScaledWidth = 4, kScaledWarpDims = 32 * kScaledWidth;

// A gathered row has one warp, and a written one as many as cover it.
KC_INLINE int warps_of_token(const ScaledCacheParams& p) {
  return p.gathers ? 1 : ceil_div(p.cache.dims(), kScaledWarpDims);
}

template <class Config>
__global__ void __launch_bounds__(32 * kScaledWarps)
    scaled_cache_kernel(const __grid_constant__ CacheParams call,
                        const __grid_constant__ ScaledCacheParams p) {
  release_next_kernel();
  const int warps = warps_of_token(p);
  const int token = blockIdx.x / warps * kScaledWarps + threadIdx.x / 32;
  if (token >= p.tokens) return;
  if (p.gathers) return gather_row<kScaledWidth>(p, token, lane_index(), 32);

  const int column = blockIdx.x % warps * kScaledWarpDims + kScaledWidth * lane_index();
  const bool has_values = column < p.cache.dims();
  const int64_t slot = call.slot(token);
  const auto values = new_values<kScaledWidth>(p, token, has_values ? column : 0);
  float largest = largest_magnitude(values, p.write.least_maximum);
#pragma unroll 1
  for (int bit = 1; kScaledWidth * bit < p.cache.group_dims; bit *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
  }
  if (has_values && call.holds(slot)) write_packet(p, slot, column, values, largest);
}

template <class Config>
void scaled_cache(const CacheParams& call, LaunchContext& context) {
  static Kernel kernel(scaled_cache_kernel<Config>, 32 * kScaledWarps, 0);
  const ScaledCacheParams& p = *call.scaled;
  const int64_t blocks = int64_t{ceil_div(p.tokens, kScaledWarps)} * warps_of_token(p);
  kernel.launch(context, blocks, Start::kInOrder, call, p);
}

}  // namespace kernelcut::cuda
