// Prefill for wide heads on mma.sync: a block takes one work item through its keys.
#pragma once

#include "cuda/prefill_plan/one_item.cuh"
#include "cuda/wide/block.cuh"

namespace kernelcut::wide {

template <class Config>
struct PrefillShape : Config {
  static constexpr int kRows = Block<Config>::kRows, kRowStep = kRows;
  static_assert(Block<Config>::kSharedBytes + sizeof(Item) <= Config::kMostSharedBytes);
};

template <class Config>
__global__ void __launch_bounds__(Block<Config>::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Plan plan,
                   int resident) {
  using Shape = PrefillShape<Config>;
  __shared__ Item item;
  if (!take_item<Shape>(p, plan, resident, item)) return;
  const HeadGroup& group = item.group;
  const KeyRange own_keys = item.keys(Config::kBlockKeys);
  const auto finish = [&](int first_row, const auto& output, auto& softmax) {
    auto* const partial = item.slot < 0
                              ? nullptr
                              : plan.partials<Shape>(item.slot) + (first_row - item.first_row) / 16;
    store_rows<Slice<Config>>(p, group, first_row, own_keys, output, softmax, partial);
  };
  Block<Config>::attend(p, group, item.first_row,
                        group.visible<Config>(p, item.first_row, item.rows), own_keys.begin,
                        item.tiles, finish);
}

template <class Config>
void prefill(const AttentionParams& call, LaunchContext& context) {
  using Shape = Block<Config>;
  static Kernel plain(prefill_kernel<Config>, Shape::kThreads, Shape::kSharedBytes);
  static Kernel general(prefill_kernel<General<Config>>, Shape::kThreads, Shape::kSharedBytes);
  launch_items<PrefillShape<Config>>(call.general ? general : plain, Params::of<Config>(call),
                                     context);
}

}  // namespace kernelcut::wide
