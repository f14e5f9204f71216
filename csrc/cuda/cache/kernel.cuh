// Runs an op of the cache family.
#pragma once

#include "common/cache_params.h"
#include "cuda/cache/append.cuh"
#include "cuda/cache/scaled.cuh"
#include "cuda/cache/write.cuh"

namespace kernelcut::cuda {

template <class Config>
void cache(const CacheParams& op, LaunchContext& context) {
  std::visit([&](const auto* p) { run<Config>(*p, context); }, op);
}

}  // namespace kernelcut::cuda
