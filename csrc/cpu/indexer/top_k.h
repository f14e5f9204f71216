// Exact top-k on the CPU: find the k-th rank of a row, then write the indices in order.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "common/indexer_params.h"
#include "cpu/common/threads.h"

namespace kernelcut::cpu::indexer {

// `ranks` has room for the row.
inline void select_in_row(const IndexerParams& p, int row, uint32_t* ranks) {
  const Interval range = p.rows.range(row);
  const int count = range.size(), k = p.top_k;
  int32_t* indices = p.indices + row * p.index_stride;
  if (count <= k) {
    std::iota(indices, indices + count, 0);
    std::fill(indices + count, indices + k, -1);
    return;
  }
  const float* const logits = p.logits_of(row, range.start);
  const auto rank_at = [&](int i) {
    return score_rank(logits[(range.start + i) * p.logits.column_stride]);
  };
  for (int i = 0; i < count; ++i) ranks[i] = rank_at(i);
  std::nth_element(ranks, ranks + k - 1, ranks + count, std::greater<>());
  const uint32_t cut = ranks[k - 1];
  int ties_left = std::count(ranks, ranks + k, cut);
  for (int i = 0, at = 0; i < count && at < k; ++i) {
    const uint32_t rank = rank_at(i);
    if (rank > cut || (rank == cut && ties_left-- > 0)) indices[at++] = i;
  }
}

inline void select_top_k(const IndexerParams& p, LaunchContext& context) {
  const Interval rows = p.rows.served;
  const int threads = std::min(context.threads, rows.size());
  const size_t longest = p.rows.longest;
  std::vector<uint32_t> ranks(threads * longest);
  parallel_for(rows.size(), threads, [&](size_t job, int worker) {
    select_in_row(p, rows.start + job, ranks.data() + worker * longest);
  });
}

}  // namespace kernelcut::cpu::indexer
