// Writes to and gathers from a cache that holds its own descales, a token at a time.
#pragma once

#include "common/scaled_cache_token.h"
#include "cpu/attention/token_runs.h"

namespace kernelcut::cpu {

template <class Config>
void run(const ScaledWriteParams& p, LaunchContext& context) {
  const RowLayout& layout = p.cache.layout;
  for_each_token(p.tokens, layout.dims(), context, [&](int token) {
    const int64_t slot = p.slot(token);
    for (int first = 0; p.holds(slot) && first < layout.dims(); first += layout.group_dims) {
      write_group<kLeastGroupDims>(p, token, slot, first);
    }
  });
}

template <class Config>
void run(const ScaledGatherParams& p, LaunchContext& context) {
  for_each_token(p.rows, p.dims, context,
                 [&](int row) { gather_row<kLeastGroupDims>(p, row, 0, 1); });
}

}  // namespace kernelcut::cpu
