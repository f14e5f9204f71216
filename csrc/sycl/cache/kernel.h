// Runs an op of the cache family.
#pragma once

#include "common/cache_params.h"
#include "sycl/cache/append.h"
#include "sycl/cache/scaled.h"
#include "sycl/cache/write.h"

namespace kernelcut::xpu {

template <class Config>
void cache(const CacheParams& op, LaunchContext& context) {
  std::visit([&](const auto* p) { run<Config>(*p, context); }, op);
}

}  // namespace kernelcut::xpu
