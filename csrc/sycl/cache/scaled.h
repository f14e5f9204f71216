// Writes to and gathers from a cache that holds its own descales. A work-group takes a token, and
// in a write, a work-item takes a group.
#pragma once

#include "common/scaled_cache_token.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

inline constexpr int kScaledWidth = 4;

template <class Config>
void run(const ScaledWriteParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    queue.parallel_for(
        grid(sycl::range<3>(1, 1, p.tokens), 1), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
          const int token = item.get_group(2), worker = item.get_local_id(2);
          const int64_t slot = p.slot(token);
          if (!p.holds(slot)) return;
          const int step = p.cache.layout.group_dims;
          for (int first = worker * step; first < p.cache.layout.dims(); first += kLanes * step) {
            write_group<kScaledWidth>(p, token, slot, first);
          }
        });
  });
}

template <class Config>
void run(const ScaledGatherParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    queue.parallel_for(
        grid(sycl::range<3>(1, 1, p.rows), 1), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
          gather_row<kScaledWidth>(p, item.get_group(2), item.get_local_id(2), kLanes);
        });
  });
}

}  // namespace kernelcut::xpu
