// Merges the parts of the prefill items whose keys were split.
#pragma once

#include "cuda/prefill_plan/queue.cuh"

namespace kernelcut::cuda {

inline constexpr int kCombineWarps = 32;
inline constexpr int kCombineWidth = 2;  // vectors of a lane: so many warps leave it 64 registers

// Called by a whole warp.
KC_DEVICE const QueuedSequence& entry_of_slot(Queue* queue, int slot) {
  const QueuedSequence* entries = queue->entries();
#pragma unroll 1
  for (int first = 0;; first += 32) {
    const QueuedSequence& own = entries[min(first + lane_index(), queue->sequences - 1)];
    const uint32_t found = __ballot_sync(kAllLanes, own.first_slot <= slot && slot < own.end_slot);
    if (found) return entries[first + __ffs(found) - 1];
  }
}

// The slots of a row block's parts divide its output among them, and a block stands for a slot.
template <class Shape>
__global__ void __launch_bounds__(32 * kCombineWarps, 1)
    combine_parts(const __grid_constant__ KernelParams p, const __grid_constant__ Plan plan) {
  // A queue was filled before the kernel that this one follows began. Whatever comes next on the
  // stream must find that kernel finished, even if nothing was split.
  if (!plan.queued || blockIdx.x == 0) wait_previous_kernel();
#pragma unroll 1
  for (int slot = blockIdx.x; slot < plan.queue->slots; slot += gridDim.x) {
    const QueuedSequence entry = entry_of_slot(plan.queue, slot);
    const uint32_t local = slot - entry.first_slot, block = local / entry.parts;
    const int part = local - block * entry.parts, kv_head = block / entry.row_blocks;
    const HeadGroup group = {entry.sequence, kv_head};
    const int first_row = (block - kv_head * entry.row_blocks) * entry.block_rows;
    const MergeShare share = {first_row, min(entry.block_rows, group.rows(p) - first_row),
                              entry.parts, part * kCombineWarps + warp_index(),
                              entry.parts * kCombineWarps};
    wait_previous_kernel();
    merge_parts<Shape, kCombineWidth>(p, group, share, [&](int of_part, int row) -> auto& {
      return plan.partials<Shape>(slot - part + of_part)[row / 16].rows[row % 16];
    });
  }
}

template <class Shape>
void finish_plan(const KernelParams& p, LaunchContext& context, int blocks, const Plan& plan) {
  if (!plan.slot_count) return;
  const auto combine = [=](LaunchContext& later) {
    static Kernel kernel(combine_parts<Shape>, 32 * kCombineWarps, 0);
    kernel.launch(later, blocks, Start::kEarly, p, plan);
  };
  // Between the two kernels of a mixed batch, it would keep them from running side by side.
  if (shares_gpu(p)) return context.defer(combine);
  combine(context);
}

}  // namespace kernelcut::cuda
