// Attention for sequences with many queries, which are work enough to share among threads.
#pragma once

#include "cpu/common/conversions.h"

namespace kernelcut::cpu {

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  attend(p, context, conversions<Config>(), KeySplitting::kNever);
}

}  // namespace kernelcut::cpu
