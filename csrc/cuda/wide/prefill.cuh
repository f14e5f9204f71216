// Prefill for wide heads: a block takes a run of packed rows through all their keys.
#pragma once

#include "common/padding.h"
#include "cuda/common/row_blocks.cuh"
#include "cuda/common/runtime.h"
#include "cuda/wide/block.cuh"

namespace kernelcut::wide {

template <class Config>
__global__ void __launch_bounds__(Block<Config>::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params p) {
  constexpr int kRows = Block<Config>::kRows, kKeys = Config::kBlockKeys;
  RowBlocks<kRows>::visit_own(p, [&](HeadGroup group, int block_row) {
    group.cut_axis<Config>(p, block_row, kRows);
    const KeyRange keys = group.visible<Config>(p, block_row, kRows);
    Block<Config>::attend(p, group, block_row, keys, keys.begin / kKeys * kKeys,
                          key_tiles<kKeys>(keys),
                          [&](int first_row, const auto& output, auto& softmax) {
                            store_output<Slice<Config>>(p, group, first_row, output, softmax);
                          });
  });
  constexpr int kClearingBlocks = 1024;  // few enough that an int counts their threads
  if (blockIdx.x < kClearingBlocks) {
    clear_padding(p, blockIdx.x * blockDim.x + threadIdx.x,
                  min(gridDim.x, kClearingBlocks) * blockDim.x);
  }
}

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  if constexpr (!Config::kGeneral) {
    if (p.general) return prefill<General<Config>>(p, context);
  }
  using Shape = Block<Config>;
  static Kernel kernel(prefill_kernel<Config>, Shape::kThreads, Shape::kSharedBytes);
  kernel.launch(context, RowBlocks<Shape::kRows>::grid(p), Start::kInOrder, Params::of<Config>(p));
}

}  // namespace kernelcut::wide
