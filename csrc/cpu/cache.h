// Writes new K and V to a paged cache, a token at a time.
#pragma once

#include "common/cache_token.h"
#include "cpu/token_runs.h"

namespace kernelcut::cpu {

template <class Config>
void cache(const CacheParams& p, LaunchContext& context) {
  const int64_t elements = int64_t{p.heads} * (p.k.head_dim + p.v.head_dim);
  for_each_token(p.tokens, elements, context, [&p](int token) {
    p.wide_packets ? cache_token<kPacketWidth>(p, token, 0, 1) : cache_token<1>(p, token, 0, 1);
  });
}

}  // namespace kernelcut::cpu
