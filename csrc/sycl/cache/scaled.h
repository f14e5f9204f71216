// Writes to and gathers from a cache that holds its own descales. A work-group takes a token, and
// in a write, a work-item takes a group.
#pragma once

#include "common/scaled_cache_token.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

template <class Config>
void scaled_cache(const CacheParams& call, LaunchContext& context) {
  constexpr int kWidth = 4;
  with_queue(context, [&](sycl::queue& queue) {
    const ScaledCacheParams p = *call.scaled;
    queue.parallel_for(
        grid(sycl::range<3>(1, 1, p.tokens), 1), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
          const int token = item.get_group(2), worker = item.get_local_id(2);
          if (p.gathers) return gather_row<kWidth>(p, token, worker, kLanes);
          const int64_t slot = call.slot(token);
          if (!call.holds(slot)) return;
          const int step = p.cache.group_dims;
          for (int first = worker * step; first < p.cache.dims(); first += kLanes * step) {
            write_group<kWidth>(p, token, slot, first);
          }
        });
  });
}

}  // namespace kernelcut::xpu
