// Merges attention states. A sub-group takes a row, which is one token's head.
#pragma once

#include "common/merge_row.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

inline constexpr int kMergeSubGroups = 8;

template <class Config, int kWidth>
void submit_merge(const MergeParams& p, sycl::queue& queue) {
  const int64_t rows = int64_t{p.tokens} * p.heads;
  queue.parallel_for(grid(sycl::range<3>(1, 1, (rows - 1) / kMergeSubGroups + 1), kMergeSubGroups),
                     [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
                       const WorkItem me{item};
                       const int64_t index = me.group(2) * kMergeSubGroups + me.sub_group();
                       if (index >= rows) return;
                       const MergeRow row(p, p.states, index / p.heads, index % p.heads);
                       for (int d = me.lane() * kWidth; d < p.head_dim; d += kLanes * kWidth) {
                         row.merge_packet<kWidth>(d);
                       }
                       me.sync_lanes();
                       if (me.lane() == 0) row.store_lse();
                     });
}

template <class Config>
void merge(const MergeParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    (p.wide_packets ? submit_merge<Config, kPacketWidth> : submit_merge<Config, 1>)(p, queue);
  });
}

}  // namespace kernelcut::xpu
