// Merges attention states, a token at a time.
#pragma once

#include "common/merge_row.h"
#include "cpu/attention/token_runs.h"

namespace kernelcut::cpu {

template <class Config>
void merge(const MergeParams& p, LaunchContext& context) {
  const int64_t elements = int64_t{p.heads} * p.head_dim * (p.states + 1);
  for_each_token(p.tokens, elements, context, [&p](int token) {
    for (int head = 0; head < p.heads; ++head) {
      const MergeRow row(p, p.states, token, head);
      int d = 0;
      for (; p.wide_packets && d + kLongPacket <= p.head_dim; d += kLongPacket)
        row.merge_packet<kLongPacket>(d);
      for (; d < p.head_dim; ++d) row.merge_packet<1>(d);
      row.store_lse();
    }
  });
}

}  // namespace kernelcut::cpu
