// Runs an indexer call as a backend's two steps: logits, and top-k.
#pragma once

#include <algorithm>

#include "common/indexer_params.h"

namespace kernelcut {

using IndexerStep = void (*)(const IndexerParams&, LaunchContext&);

// For both steps, rows go in chunks whose logits take at most `scratch_bytes`, or else one row (of
// paged keys: one sequence) at a time.
inline void run_indexer_steps(const IndexerParams& call, LaunchContext& context,
                              IndexerStep write_logits, IndexerStep select_top_k,
                              int64_t scratch_bytes) {
  if (call.task == IndexerParams::Task::kLogits) return write_logits(call, context);
  if (call.task == IndexerParams::Task::kTopK || call.rows.longest <= call.top_k) {
    return select_top_k(call, context);
  }

  const int64_t row_stride = (call.rows.longest + 31) / 32 * 32;
  const int64_t row_bytes = row_stride * sizeof(float);
  const int unit = call.k.paged ? call.rows.per_sequence : 1;
  const Interval all = call.rows.served;
  const int chunk =
      unit * std::clamp<int64_t>(scratch_bytes / row_bytes / unit, 1, all.size() / unit);

  IndexerParams p = call;
  float* const scratch = static_cast<float*>(context.scratch(chunk * row_bytes));
  p.logits = {scratch, row_stride, 1, call.rows.longest, /*from_start=*/true, /*clean=*/false};
  for (int first = all.start; first < all.end; first += chunk) {
    p.rows.served = Interval{first, first + chunk}.within(all);
    write_logits(p, context);
    select_top_k(p, context);
  }
}

}  // namespace kernelcut
