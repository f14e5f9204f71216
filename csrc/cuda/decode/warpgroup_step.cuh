// On Hopper, four warps of a team take 64 keys at a time through wgmma, where mma.sync would leave
// a tall block of rows bound by shared memory. Both keep rows and sums in the same registers.
#pragma once

#include "cuda/common/hopper_ptx.cuh"
#include "cuda/common/warp_products.cuh"

namespace kernelcut::cuda {

inline constexpr int kWarpgroupKeys = 64;

// Returns whether this warp has taken the keys. It adds nothing if they need a mask or a higher
// maximum, and must then take them tile by tile.
template <class Config, class Products, class Softmax>
KC_DEVICE bool try_as_warpgroup(const typename Products::Queries& queries, uint32_t keys,
                                uint32_t values, int first_key, Softmax& softmax,
                                typename Products::Output& output) {
  using namespace sm90;
  using T = typename Config::KV;
  constexpr int kQuerySteps = Products::Queries::kSteps, kKeySteps = kWarpgroupKeys / 16;
  const Operand<typename Products::KeyTile> k(keys);
  const Operand<typename Products::ValueTile> v(values);

  uint4 q[kQuerySteps];
#pragma unroll
  for (int i = 0; i < kQuerySteps; ++i) q[i] = queries.fragments[i][lane_index()];
  float s[kWarpgroupKeys / 2];
  pin(q);
  begin_products();
#pragma unroll
  for (int i = 0; i < kQuerySteps; ++i) {
    Wgmma<T, kWarpgroupKeys, false>::run(s, q[i], k.columns(i), i > 0);
  }
  commit_products();
  wait_products<0>();
  pin(s);

  uint4 weights[kKeySteps];
  const bool taken = softmax.try_weigh_plainly(first_key, s, weights);
  if (__builtin_expect(!taken, 0)) {
#pragma unroll
    for (uint4& step : weights) step = {};
  }
  pin(output.values);
  pin(weights);
  begin_products();
#pragma unroll
  for (int i = 0; i < kKeySteps; ++i) {
    Wgmma<T, Config::kHeadDimV, true>::run(output.values, weights[i], v.rows(i, 0), true);
  }
  commit_products();
  wait_products<0>();
  pin(output.values);
  return taken;
}

}  // namespace kernelcut::cuda
