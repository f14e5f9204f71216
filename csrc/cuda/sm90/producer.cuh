// The warpgroup that takes work from the queue and fills shared memory for it. Each warp has one
// job, so that none waits behind another's.
#pragma once

#include "cuda/sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

struct TensorMaps {
  CUtensorMap k, v;
  int box_keys;  // 0 if TMA cannot fetch this call's keys
};

template <class Config>
class Producer {
 public:
  using Shared = SharedMemory<Config>;

  KC_DEVICE Producer(const KernelParams& p, const TensorMaps& maps, const Shared& shared)
      : p_(p), maps_(maps), shared_(shared) {}

  KC_DEVICE void run(int warp, Queue* queue) const {
    if (warp < Shared::kQueryWarps) {
      schedule_and_load_queries(warp, queue);
    } else if (warp == Shared::kQueryWarps) {
      load_tiles<true>(landing<Shared::kWidensKeys>(shared_.stored_keys, shared_.keys));
    } else {
      load_tiles<false>(landing<Shared::kWidensValues>(shared_.stored_values, shared_.values));
    }
  }

 private:
  using KV = typename Config::KV;
  static constexpr int kKeys = Config::kBlockKeys;

  template <bool kWidens, class Stored, class Ready>
  KC_DEVICE static auto landing(Stored stored, Ready ready) {
    if constexpr (kWidens) {
      return stored;
    } else {
      return ready;
    }
  }

  // wgmma reads through another proxy than cp.async writes.
  KC_DEVICE static void finish_gathering() {
    commit_copies();
    wait_copies<0>();
    fence_async_proxy();
  }

  KC_DEVICE void schedule_and_load_queries(int warp, Queue* queue) const {
    uint32_t item = 0;
    int rank = 0;
    const auto publish = [&](int number) {
      const Work work = find_work<Config>(p_, queue, number, maps_.box_keys, rank);
      if (fresh_lane_index() == 0) shared_.work(item) = work;
      shared_.work_ready(item).arrive();
    };
    for (typename Shared::Queries::At at;; at.advance(), ++item) {
      if (warp == 0) {
        int number = blockIdx.x;
        if (item > 0) {
          shared_.work_wanted().wait((item - 1) % 2);
          if (fresh_lane_index() == 0) number = atomicAdd(&queue->next_item, 1);
        }
        publish(uniform(number));
      }
      shared_.work_ready(item).wait(item / Shared::kWorkSlots % 2);
      const Work& work = shared_.work(item);
      if (uniform(work.tiles) == 0) return;

      shared_.queries.wait_empty(at);
#pragma unroll 1
      for (int row = 32 * warp; row < Shared::kRows; row += 32 * Shared::kQueryWarps) {
        const int lane = fresh_lane_index();
        const auto* q =
            work.group.row_of<const typename Config::Q>(p_, p_.q, work.first_row + row + lane);
        gather_rows<typename Shared::Queries::Tile, 32>(shared_.queries.tile(at) + row * 128, q,
                                                        p_.head_dim_qk, p_.narrow_q, lane);
      }
      finish_gathering();
      shared_.queries.full(at).arrive();
    }
  }

  template <bool kIsKeys, class Ring>
  KC_DEVICE void load_tiles(Ring ring) const {
    const CUtensorMap& map = kIsKeys ? maps_.k : maps_.v;
    if (maps_.box_keys) prefetch_map(map);
    typename Ring::At at;
    shared_.for_each_work([&](const Work& work, int tiles) {
      const TileRange boxed = {uniform(work.boxed.begin), uniform(work.boxed.end)};
      int key = uniform(work.last_key_tile);
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, key -= kKeys, at.advance()) {
        // Soon enough to hide the next item's start, and late enough to keep the blocks even.
        if (kIsKeys && tile == max(0, tiles - 2)) shared_.work_wanted().arrive();
        if (boxed.contains(tile)) {
          load_boxes(ring, at, work.group, key, map);
        } else {
          gather(ring, at, work.group, key, kIsKeys ? p_.k : p_.v,
                 kIsKeys ? p_.head_dim_qk : p_.head_dim_v);
        }
        ring.full(at).arrive();
      }
    });
  }

  template <class Ring>
  KC_DEVICE void load_boxes(Ring ring, typename Ring::At at, const HeadGroup& group, int first_key,
                            const CUtensorMap& map) const {
    using Tile = typename Ring::Tile;
    const int box = maps_.box_keys, head = uniform(group.kv_head);
    const int key = first_key + min(fresh_lane_index() * box, kKeys - box);
    const KeyPlace place = group.place(p_, key, group.table_entry(p_, key));
    ring.wait_empty(at);
    if (elect_one()) ring.full(at).expect_bytes(Tile::kBytes);
#pragma unroll 1
    for (int row = 0, lane = 0; row < kKeys; row += box, ++lane) {
      const int page = __shfl_sync(kAllLanes, place.page, lane);
      const int slot = __shfl_sync(kAllLanes, place.slot, lane);
      if (elect_one()) {
#pragma unroll
        for (int block = 0; block < Tile::kBlocks; ++block) {
          load_box(ring.tile(at) + block * Tile::kBlockBytes + row * 128, map, ring.full(at),
                   block * 128 / sizeof(KV), slot, head, page);
        }
      }
    }
  }

  template <class Ring>
  KC_DEVICE void gather(Ring ring, typename Ring::At at, const HeadGroup& group, int first_key,
                        const TensorView& tensor, int dims) const {
    constexpr int kRound = kKeys % 32 ? 16 : 32;
    const KeyRange in_use = group.sequence.used_keys(p_);
    int key = first_key + fresh_lane_index();
    uint32_t entry = group.table_entry(p_, key, in_use);
    ring.wait_empty(at);
#pragma unroll 1
    for (int row = 0; row < kKeys; row += kRound) {
      const KV* source =
          in_use.contains(key) ? group.key_row<KV>(tensor, group.place(p_, key, entry)) : nullptr;
      key += kRound;
      entry = group.table_entry(p_, key, in_use);
      gather_rows<typename Ring::Tile, kRound>(ring.tile(at) + row * 128, source, dims,
                                               p_.narrow_kv, fresh_lane_index());
    }
    finish_gathering();
  }

  const KernelParams& p_;
  const TensorMaps& maps_;
  const Shared& shared_;
};

}  // namespace kernelcut::sm90
