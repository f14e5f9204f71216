// The warpgroup that takes work from the queue and fills shared memory for it. Each warp has one
// job, so that none waits behind another's.
#pragma once

#include "cuda/prefill_sm90/tile_loader.cuh"

namespace kernelcut::sm90 {

template <class Config>
class Producer {
 public:
  using Shared = SharedMemory<Config>;

  KC_DEVICE Producer(const KernelParams& p, const TensorMaps& maps, const Shared& shared)
      : p_(p), maps_(maps), shared_(shared) {}

  KC_DEVICE void run(int warp, const Plan& plan) const {
    if (warp < Shared::kQueryWarps) {
      schedule_and_load_queries(warp, plan);
    } else if (warp == Shared::kQueryWarps) {
      load_tiles<true>(shared_.stored_keys, shared_.keys);
    } else {
      load_tiles<false>(shared_.stored_values, shared_.values);
    }
  }

 private:
  // What is to be widened lands in a ring of its own.
  template <bool kIsKeys, class Stored, class Ready>
  KC_DEVICE void load_tiles(Stored stored, Ready ready) const {
    if constexpr (Stored::kTileBytes > 0) {
      TileLoader<Config, Stored, kIsKeys>(p_, maps_, stored).run(shared_);
    } else {
      TileLoader<Config, Ready, kIsKeys>(p_, maps_, ready).run(shared_);
    }
  }

  KC_DEVICE void schedule_and_load_queries(int warp, const Plan& plan) const {
    uint32_t item = 0;
    int rank = 0, number = blockIdx.x, nth = 0;  // the last counts an item's fixed parts
    for (typename Shared::Queries::At at;; at.advance(), ++item) {
      if (warp == 0 && plan.queued) {
        if (item > 0) {
          shared_.work_wanted().wait((item - 1) % 2);
          if (nth == 0 && fresh_lane_index() == 0) number = atomicAdd(&plan.queue->next_item, 1);
        }
        const Work work = find_work<Shape<Config>>(p_, plan.queue, uniform(number),
                                                   maps_.loads_whole_tiles(), rank, nth);
        nth = work.goes_on ? nth + 1 : 0;
        shared_.work_done(item).wait(item / Shared::kWorkSlots % 2 ^ 1);
        if (fresh_lane_index() == 0) shared_.work(item) = work;
        shared_.work_ready(item).arrive();
      }
      shared_.work_ready(item).wait(item / Shared::kWorkSlots % 2);
      const Work& work = shared_.work(item);
      if (uniform(work.tiles) == 0) return;

      shared_.queries.wait_empty(at);
      const int rows = (uniform(work.rows) + 63) & ~63;
#pragma unroll 1
      for (int row = 32 * warp; row < rows; row += 32 * Shared::kQueryWarps) {
        load_queries(work, row, shared_.queries.tile(at) + row * 128);
      }
      announce_copies(shared_.queries.full(at));
      shared_.work_done(item).arrive();
    }
  }

  KC_DEVICE void load_queries(const Work& work, int first, uint32_t target) const {
    using Tile = typename Shared::Queries::Tile;
    const HeadGroup& group = work.group;
    const int lane = fresh_lane_index(), row = work.first_row + min(first + lane, work.rows - 1);
    if (const NearRows& near = maps_.near_q; __builtin_expect(near.data != nullptr, 1)) {
      const uint32_t offset = near.offset(0, group.token(p_, row), group.head(p_, row));
      near.gather<Tile, 32>(target, offset, p_.head_dim_qk, lane);
    } else {
      const auto* q = group.row_of<const typename Config::Q>(p_, p_.q, row);
      gather_rows<Tile, 32>(target, q, p_.head_dim_qk, p_.narrow_q, lane);
    }
  }

  const KernelParams& p_;
  const TensorMaps& maps_;
  const Shared& shared_;
};

}  // namespace kernelcut::sm90
