// Writes new K and V to a paged cache, a token at a time.
#pragma once

#include "common/cache_token.h"
#include "common/quantise_token.h"
#include "cpu/attention/token_runs.h"

namespace kernelcut::cpu {

inline void cache_rows(const CacheWriteParams& p, const CacheWrite& write, int token,
                       int64_t slot) {
  const int page = slot / p.page_size, position = slot % p.page_size;
  for (int head = 0; head < p.heads; ++head) {
    int d = 0;
    for (; p.wide_packets && d + kLongPacket <= write.head_dim; d += kLongPacket) {
      cache_packet<kLongPacket>(p, write, {0, token, head, d}, {page, position, head, d});
    }
    for (; d < write.head_dim; ++d) {
      cache_packet<1>(p, write, {0, token, head, d}, {page, position, head, d});
    }
  }
}

template <class Config>
void run(const CacheWriteParams& p, LaunchContext& context) {
  const int64_t elements = int64_t{p.heads} * (p.k.head_dim + p.v.head_dim);
  for_each_token(p.tokens, elements, context, [&p](int token) {
    if (p.quantises_rows()) return quantise_token(p, token, 0, 1);
    const int64_t slot = p.slot(token);
    if (!p.holds(slot)) return;
    for (const CacheWrite* write : {&p.k, &p.v}) cache_rows(p, *write, token, slot);
  });
}

}  // namespace kernelcut::cpu
