// Writes new K and V to a paged cache. A work-group takes a token.
#pragma once

#include "common/cache_token.h"
#include "common/quantise_token.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

inline constexpr int kCacheSubGroups = 4;

template <class Config, int kWidth>
void submit_cache(const CacheWriteParams& p, sycl::queue& queue) {
  queue.parallel_for(grid(sycl::range<3>(1, 1, p.tokens), kCacheSubGroups),
                     [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
                       cache_token<kWidth>(p, item.get_group(2), item.get_local_id(2),
                                           kCacheSubGroups * kLanes);
                     });
}

template <class Config>
void submit_quantise(const CacheWriteParams& p, sycl::queue& queue) {
  queue.parallel_for(grid(sycl::range<3>(1, 1, p.tokens), kCacheSubGroups),
                     [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
                       quantise_token(p, item.get_group(2), item.get_local_id(2),
                                      kCacheSubGroups * kLanes);
                     });
}

template <class Config>
void run(const CacheWriteParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    if (p.quantises_rows()) return submit_quantise<Config>(p, queue);
    (p.wide_packets ? submit_cache<Config, kPacketWidth> : submit_cache<Config, 1>)(p, queue);
  });
}

}  // namespace kernelcut::xpu
