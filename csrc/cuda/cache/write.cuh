// Writes new K and V to a paged cache. A block takes a token.
#pragma once

#include "common/cache_token.h"
#include "common/quantise_token.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kCacheThreads = 128;

template <class Config, int kWidth>
__global__ void __launch_bounds__(kCacheThreads)
    cache_kernel(const __grid_constant__ CacheWriteParams p) {
  wait_previous_kernel();
  release_next_kernel();
  cache_token<kWidth>(p, blockIdx.x, threadIdx.x, kCacheThreads);
}

template <class Config>
__global__ void __launch_bounds__(kCacheThreads)
    quantise_kernel(const __grid_constant__ CacheWriteParams p) {
  wait_previous_kernel();
  release_next_kernel();
  quantise_token(p, blockIdx.x, threadIdx.x, kCacheThreads);
}

template <class Config>
void run(const CacheWriteParams& p, LaunchContext& context) {
  static Kernel wide(cache_kernel<Config, kPacketWidth>, kCacheThreads, 0);
  static Kernel narrow(cache_kernel<Config, 1>, kCacheThreads, 0);
  static Kernel quantise(quantise_kernel<Config>, kCacheThreads, 0);
  (p.quantises_rows() ? quantise
   : p.wide_packets   ? wide
                      : narrow)
      .launch(context, p.tokens, Start::kEarly, p);
}

}  // namespace kernelcut::cuda
