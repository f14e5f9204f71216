// Appends new K and V to a cache, and applies the rotary embedding. A block takes a token.
#pragma once

#include "common/append_token.h"
#include "cuda/common/ptx.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kAppendThreads = 256;

template <class Config, int kWidth>
__global__ void __launch_bounds__(kAppendThreads)
    append_kernel(const __grid_constant__ AppendParams p) {
  wait_previous_kernel();
  release_next_kernel();
  append_job<kWidth>(p, blockIdx.x, threadIdx.x, kAppendThreads);
}

template <class Config>
void run(const AppendParams& p, LaunchContext& context) {
  static Kernel wide(append_kernel<Config, kPacketWidth>, kAppendThreads, 0);
  static Kernel narrow(append_kernel<Config, 1>, kAppendThreads, 0);
  (p.wide_packets ? wide : narrow).launch(context, p.jobs(), Start::kEarly, p);
}

}  // namespace kernelcut::cuda
