// Runs an op of the cache family.
#pragma once

#include "common/cache_params.h"
#include "cpu/cache/append.h"
#include "cpu/cache/scaled.h"
#include "cpu/cache/write.h"

namespace kernelcut::cpu {

template <class Config>
void cache(const CacheParams& op, LaunchContext& context) {
  std::visit([&](const auto* p) { run<Config>(*p, context); }, op);
}

}  // namespace kernelcut::cpu
