// Prefill: a work-group takes a block of rows through all the keys that they see.
#pragma once

#include "sycl/attention/attend.h"

namespace kernelcut::xpu {

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    queue.submit([&](sycl::handler& handler) {
      const sycl::local_accessor<Tiles<Config>> tiles(1, handler);
      handler.parallel_for(Block<Config>::grid_for(p, 1), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
        const WorkItem me{item};
        const Block<Config> block(p, me);
        if (block.rows == 0) return;
        TileWalk(p, block, me, tiles[0]).over(block.keys(p)).write_out(p, block, me);
      });
    });
  });
}

}  // namespace kernelcut::xpu
