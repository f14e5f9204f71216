// What one thread of the indexer's logits works on, all in fp32.
#pragma once

#include "common/indexer_params.h"

namespace kernelcut::cpu::indexer {

// A job widens this many keys once, for this many rows.
inline constexpr int kJobKeys = 512, kJobRows = 16;

// Starts as zeros, which the heads that a call lacks keep.
template <int kDim>
struct alignas(64) Workspace {
  float keys[kJobKeys][kDim], scales[kJobKeys], sums[kJobKeys];
  float query[kMaxIndexHeads][kDim], query_by_dim[kDim][kMaxIndexHeads], weights[kMaxIndexHeads];
};

}  // namespace kernelcut::cpu::indexer
