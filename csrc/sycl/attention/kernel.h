// Attention on the vector units. Prefill, decode and sparse attention differ only in their config.
#pragma once

#include "sycl/attention/walk.h"

namespace kernelcut::xpu {

template <class Config>
struct AttentionKernel {
  using Block = BlockOf<Config>;
  using O = typename Config::O;
  static constexpr int kSubGroups = Config::kSubGroups, kLanes = xpu::kLanes;

  AttentionParams p;
  Splits splits;

  [[sycl::reqd_work_group_size(1, 1, kSubGroups* kLanes)]] KC_SUB_GROUPS void operator()(
      sycl::nd_item<3> item) const {
    const WorkItem me{item};
    clear_padding(p, me);
    const Block block(p, me);
    if (block.rows == 0) return;
    TileWalk<Config> walk(p, block, me, me.local_memory<Tiles<Config>>());
    const auto keys = splits.share<Config::kBlockKeys>(block.keys(p), me);
    walk.add(keys);
    walk.end(splits, MissingKeys(p, block, me, keys.range));
  }
};

template <class Config>
void attend(const AttentionParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    attend_in_splits<AttentionKernel<Config>>(p, context, queue);
  });
}

}  // namespace kernelcut::xpu
