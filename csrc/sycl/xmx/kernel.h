// Prefill and decode on the matrix engine. They differ only in their config.
#pragma once

#include "sycl/xmx/walk.h"

#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

namespace kernelcut::xmx {

template <class Config, int kSubGroupSize, bool kEmulated>
struct AttentionKernel {
  using Walk = RowWalk<Config, Engine<kSubGroupSize, kEmulated>>;
  using Memory = typename Walk::Memory;
  using Block = typename Walk::Block;
  using O = typename Config::O;
  static constexpr int kLanes = kSubGroupSize, kSubGroups = Memory::kItems / kLanes;

  AttentionParams p;
  xpu::Splits splits;

  void operator()(sycl::nd_item<3> item) const {
    if constexpr (KC_HAS_ENGINE(kLanes, kEmulated)) {
      const WorkItem me{item};
      xpu::clear_padding(p, me);
      const Block block(p, me);
      if (block.rows) Walk(p, block, me, me.local_memory<Memory>()).run(splits);
    }
  }

  auto get(sycl::ext::oneapi::experimental::properties_tag) const {
    using namespace sycl::ext::oneapi::experimental;
    constexpr auto kItems = work_group_size<1, 1, Memory::kItems>;
    if constexpr (kEmulated) {
      return properties{sub_group_size<kLanes>, kItems};
    } else {
      // A row's sums alone take a register for each dim.
      return properties{sub_group_size<kLanes>, kItems,
                        sycl::ext::intel::experimental::grf_size<256>};
    }
  }
};

template <class Config, int kLanes>
void attend_with(bool emulated, const AttentionParams& p, LaunchContext& context,
                 sycl::queue& queue) {
  if (emulated)
    return xpu::attend_in_splits<AttentionKernel<Config, kLanes, true>>(p, context, queue);
  xpu::attend_in_splits<AttentionKernel<Config, kLanes, false>>(p, context, queue);
}

template <class Config>
void attend(const AttentionParams& p, LaunchContext& context) {
  xpu::with_queue(context, [&](sycl::queue& queue) {
    const xpu::MatrixEngine engine = xpu::matrix_engine(queue);
    (engine.lanes == 8 ? attend_with<Config, 8> : attend_with<Config, 16>)(engine.emulated, p,
                                                                           context, queue);
  });
}

}  // namespace kernelcut::xmx
