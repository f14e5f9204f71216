// Attention for sequences with few queries, where threads share the keys instead.
#pragma once

#include "cpu/common/conversions.h"

#define KC_ISA_SOURCE "cpu/attention/vector/bundle.h"
#include "cpu/common/for_each_isa.h"

namespace kernelcut::cpu {

template <class Config>
void decode(const AttentionParams& p, LaunchContext& context) {
  Routines routines = conversions<Config>();
  using KV = typename Config::KV;
  if constexpr (!kIsNvfp4<KV>) routines.bundles = KC_FOR_ACTIVE_ISA(kBundles<KV>);
  if constexpr (kIsQuantised<KV>) {
    if (p.descales_rows()) routines.bundles = KC_FOR_ACTIVE_ISA(kBundles<FP32>);
  }
  attend(p, context, routines, KeySplitting::kAllowed);
}

}  // namespace kernelcut::cpu
