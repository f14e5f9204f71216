// Latent attention on Hopper, over whole sequences or over sparse indices. A tile of the cache is
// read once, and serves as both K and V for 64 rows.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/mla/follower.cuh"
#include "cuda/mla/leader.cuh"
#include "cuda/mla/producer.cuh"
#include "cuda/mla/transposed/kernel.cuh"

namespace kernelcut::mla {

inline constexpr int kThreads = 3 * 128;

template <class Config>
__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ Params p, BlockScratch* all_scratch) {
  extern __shared__ __align__(1024) char tiles[];
  const Shared<typename Config::KV> shared(tiles);
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32 && p.has_maps) prefetch_map(p.latent_map), prefetch_map(p.rope_map);
  __syncthreads();
  wait_previous_kernel();
  release_next_kernel();

  BlockScratch* scratch = all_scratch ? all_scratch + blockIdx.x : nullptr;
  const int warp = warp_index();
  // Every thread starts with 168 registers. ptxas lays these branches out last to first, and code
  // past the first 64 KB starts cold, which the producer's long start can least afford.
  if (warp >= 8) {
    take_registers<176>();
    follow<Config>(p, shared, scratch, warp - 8);
  } else if (warp >= 4) {
    take_registers<208>();
    Leader<Config>(p, shared, warp - 4).run(scratch);
  } else {
    give_up_registers<120>();
    Producer<Config>(p, shared, warp).run(scratch);
  }
}

template <class Config, RowFormat kFormat>
Kernel& kernel_for(const AttentionParams&) {
  using KV = typename Config::KV;
  if constexpr (Config::kTransposed) {
    return transposed::kernel<Config, Config::kBlockRows, kFormat>();
  } else {
    static_assert(Shared<KV>::kBytes <= Config::kMostSharedBytes);
    static Kernel kernel(attend_kernel<Config>, kThreads, Shared<KV>::kBytes);
    return kernel;
  }
}

template <class Config, RowFormat kFormat = RowFormat::kPlain>
void attend(const AttentionParams& call, LaunchContext& context) {
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  if constexpr (kFormat == RowFormat::kPlain && Config::kSparse && kMeetScaledRows<Q, KV>) {
    if (call.rows == RowFormat::kScaled) return attend<Config, RowFormat::kScaled>(call, context);
    if (call.rows == RowFormat::kExponent)
      return attend<Config, RowFormat::kExponent>(call, context);
  }
  Kernel& kernel = kernel_for<Config, kFormat>(call);
  static Kernel combine(combine_kernel<typename Config::O>, kCombineThreads, 0);

  Params p = {KernelParams::of<Config>(call), latent_terms<Q, KV>(call)};
  if (kFormat == RowFormat::kExponent)
    p.terms = cut_terms<Q, KV>(call, layout_of(kFormat).fp8_dims);
  p.narrow_q |= call.q_v.data && KernelParams::narrow<Q>(call.q_v, kLatentDims);
  if (!Config::kSparse && !kIsFp8<KV> && p.runs_of_16) {
    p.has_maps = encode_tensor_map(p.latent_map, p, p.terms.k_main, 2, kLatentDims, kWarpRows) &&
                 encode_tensor_map(p.rope_map, p, p.terms.k_rest, 2, kRopeDims, kWarpRows);
  }
  const int blocks = kernel.resident_blocks(context);
  const bool splits = p.num_splits != 1;
  void* scratch = splits ? context.scratch(sizeof(BlockScratch) * blocks) : nullptr;
  kernel.launch(context, blocks, Start::kEarly, p, scratch);
  if (!splits) return;
  combine.launch(context, blocks * kCombineSlices, Start::kEarly, static_cast<KernelParams&>(p),
                 scratch);
}

}  // namespace kernelcut::mla
