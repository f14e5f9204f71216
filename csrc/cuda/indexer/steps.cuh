// An indexer call on a GPU, given the tensor cores to use.
#pragma once

#include "common/indexer_steps.h"
#include "cuda/indexer/logits.cuh"
#include "cuda/indexer/top_k.cuh"

namespace kernelcut::cuda::indexer {

// Enough rows of a 128k context for top-k, with a block to a row, to fill the GPU.
inline constexpr int64_t kScratchBytes = 128 << 20;

template <class Config, template <int, int> class Products>
void run_steps(const IndexerParams& p, LaunchContext& context) {
  run_indexer_steps(p, context, write_logits<Config, Products>, select_top_k<Config>,
                    kScratchBytes);
}

}  // namespace kernelcut::cuda::indexer
