// Writes to and gathers from a cache that holds its own descales, a token at a time.
#pragma once

#include "common/scaled_cache_token.h"
#include "cpu/attention/token_runs.h"

namespace kernelcut::cpu {

inline void scaled_cache(const CacheParams& call, LaunchContext& context) {
  const ScaledCacheParams& p = *call.scaled;
  for_each_token(p.tokens, p.cache.dims(), context, [&](int token) {
    if (p.gathers) return gather_row<kLeastGroupDims>(p, token, 0, 1);
    const int64_t slot = call.slot(token);
    for (int first = 0; call.holds(slot) && first < p.cache.dims(); first += p.cache.group_dims) {
      write_group<kLeastGroupDims>(p, token, slot, first);
    }
  });
}

}  // namespace kernelcut::cpu
