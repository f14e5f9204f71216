// Appends new K and V to a cache, and applies the rotary embedding. A work-group takes a token.
#pragma once

#include "common/append_token.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

inline constexpr int kAppendSubGroups = 8;

template <class Config, int kWidth>
void submit_append(const AppendParams& p, sycl::queue& queue) {
  queue.parallel_for(grid(sycl::range<3>(1, 1, p.jobs()), kAppendSubGroups),
                     [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
                       append_job<kWidth>(p, item.get_group(2), item.get_local_id(2),
                                          kAppendSubGroups * kLanes);
                     });
}

template <class Config>
void run(const AppendParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    (p.wide_packets ? submit_append<Config, kPacketWidth> : submit_append<Config, 1>)(p, queue);
  });
}

}  // namespace kernelcut::xpu
