// How a warp brings 16 rows of queries or keys into a tile.
#pragma once

#include "cuda/mla/shared_memory.cuh"

namespace kernelcut::mla {

// As load_box for the one KV head. What is not read again is the first that L2 gives up, which
// leaves the partial results there.
KC_DEVICE void load_key_box(uint32_t target, const CUtensorMap& map, Barrier full, int dim,
                            KeyPlace first, Reuse reuse) {
  uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, 0, %5}], [%2], %6;" ::"r"(target),
      "l"(&map), "r"(full.address), "r"(dim), "r"(first.slot), "r"(first.page),
      "l"(reuse == Reuse::kNone ? once : again)
      : "memory");
}

// Lane i names row i % 16, and a null row becomes zeros.
template <int kTileRows, int kDims, class T>
KC_DEVICE void copy_rows(uint32_t target, const T* lane_row, bool narrow = false) {
  gather_rows<Tile<T, kTileRows, kDims>, kWarpRows>(target, lane_row, kDims, narrow, lane_index());
}

// Completes the warp's share of a barrier once all that it has copied so far has landed. The warp
// does not wait for that, so the proxy fence is left to the readers.
KC_DEVICE void arrive_with_copies(Barrier full) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full.address) : "memory");
  full.arrive();
}

}  // namespace kernelcut::mla
