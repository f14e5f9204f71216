// An indexer call on the CPU.
#pragma once

#include "common/indexer_steps.h"
#include "cpu/indexer/logits.h"
#include "cpu/indexer/top_k.h"

namespace kernelcut::cpu::indexer {

inline constexpr int64_t kScratchBytes = 32 << 20;

template <class Config>
void run_steps(const IndexerParams& p, LaunchContext& context) {
  run_indexer_steps(p, context, write_logits<Config::kHeadDim>, select_top_k, kScratchBytes);
}

}  // namespace kernelcut::cpu::indexer
