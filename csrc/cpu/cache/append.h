// Appends new K and V to a cache, and applies the rotary embedding, a token at a time.
#pragma once

#include "common/append_token.h"
#include "cpu/attention/token_runs.h"

namespace kernelcut::cpu {

template <class Config>
void run(const AppendParams& p, LaunchContext& context) {
  int64_t elements = 0;
  for (const AppendedRows& rows : p.rows) {
    elements += int64_t{rows.tokens} * rows.heads * rows.head_dim;
  }
  for_each_token(p.jobs(), elements / p.jobs(), context, [&p](int job) {
    p.wide_packets ? append_job<kPacketWidth>(p, job, 0, 1) : append_job<1>(p, job, 0, 1);
  });
}

}  // namespace kernelcut::cpu
