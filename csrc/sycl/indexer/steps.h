// An indexer call on SYCL.
#pragma once

#include "common/indexer_steps.h"
#include "sycl/indexer/logits.h"
#include "sycl/indexer/top_k.h"

namespace kernelcut::xpu::indexer {

inline constexpr int64_t kScratchBytes = 32 << 20;

template <class Config>
void run_steps(const IndexerParams& p, LaunchContext& context) {
  run_indexer_steps(p, context, write_logits<Config::kHeadDim>, select_top_k, kScratchBytes);
}

}  // namespace kernelcut::xpu::indexer
