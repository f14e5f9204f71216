// Attention for sequences with few queries, where threads share the keys instead.
#pragma once

#include "cpu/conversions.h"

namespace kernelcut::cpu {

template <class Config>
void decode(const AttentionParams& p, LaunchContext& context) {
  attend(p, context, conversions<Config>(), KeySplitting::kAllowed);
}

}  // namespace kernelcut::cpu
