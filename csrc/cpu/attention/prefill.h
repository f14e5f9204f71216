// Attention for sequences with many queries.
#pragma once

#include "cpu/common/conversions.h"

namespace kernelcut::cpu {

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  attend(p, context, conversions<Config>(), KeySplitting::kWhenIdle);
}

}  // namespace kernelcut::cpu
