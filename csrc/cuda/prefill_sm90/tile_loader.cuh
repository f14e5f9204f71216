// The warp that fills the ring of K, or of V: by TMA where it can, and else row by row.
#pragma once

#include "cuda/prefill_sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

struct TensorMaps {
  CUtensorMap k, v;
  int box_keys;  // 0 if TMA cannot fetch this call's keys
};

// Completes this warp's arrival at `full` once its copies have landed, and does not wait for that.
// They are then in shared memory, where wgmma finds them with no fence of its proxy.
template <class FullBarrier>
KC_DEVICE void announce_copies(FullBarrier full) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full.address) : "memory");
  full.arrive();
}

template <class Config, class Ring, bool kIsKeys>
class TileLoader {
 public:
  KC_DEVICE TileLoader(const KernelParams& p, const TensorMaps& maps, Ring ring)
      : p_(p), maps_(maps), ring_(ring) {}

  KC_DEVICE void run(const SharedMemory<Config>& shared) {
    if (maps_.box_keys) prefetch_map(map());
    shared.for_each_work([&](const Work& work, int tiles) {
      const TileRange boxed = {uniform(work.boxed.begin), uniform(work.boxed.end)};
      int key = uniform(work.last_key_tile);
      uint32_t entry = 0;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, key -= kKeys, at_.advance()) {
        // Soon enough to hide the next item's start, and late enough to keep the blocks even.
        if (kIsKeys && tile == max(0, tiles - kLookAhead)) shared.work_wanted().arrive();
        if (boxed.contains(tile)) {
          if (tile == boxed.begin) entry = work.group.table_entry<Config>(p_, box_key(key));
          load_boxes(work.group, key, entry, tile + 1 < boxed.end);
        } else {
          if (tile == 0 || tile == boxed.end) entry = first_entry(work.group, key);
          gather(work.group, key, entry);
        }
      }
    });
  }

 private:
  using KV = typename Config::KV;
  using Tile = typename Ring::Tile;
  static constexpr int kKeys = Config::kBlockKeys, kRound = kKeys % 32 ? 16 : 32, kLookAhead = 2;

  KC_DEVICE const CUtensorMap& map() const { return kIsKeys ? maps_.k : maps_.v; }

  // The first key of the box that this lane looks up.
  KC_DEVICE int box_key(int first_key) const {
    return first_key + min(fresh_lane_index() * maps_.box_keys, kKeys - maps_.box_keys);
  }

  // Reads the next tile's `entry` ahead, if `more` come by TMA.
  KC_DEVICE void load_boxes(const HeadGroup& group, int first_key, uint32_t& entry,
                            bool more) const {
    const int box = maps_.box_keys, head = uniform(group.kv_head);
    const int key = box_key(first_key);
    const KeyPlace place = group.place<Config>(p_, key, entry);
    if (more) entry = group.table_entry<Config>(p_, key - kKeys);
    ring_.wait_empty(at_);
    if (elect_one()) ring_.full(at_).expect_bytes(Tile::kBytes);
#pragma unroll 1
    for (int row = 0, lane = 0; row < kKeys; row += box, ++lane) {
      const int page = __shfl_sync(kAllLanes, place.page, lane);
      const int slot = __shfl_sync(kAllLanes, place.slot, lane);
      if (elect_one()) {
#pragma unroll
        for (int block = 0; block < Tile::kBlocks; ++block) {
          load_box(ring_.tile(at_) + block * Tile::kBlockBytes + row * 128, map(), ring_.full(at_),
                   block * 128 / sizeof(KV), slot, head, page);
        }
      }
    }
    ring_.full(at_).arrive();
  }

  KC_DEVICE uint32_t first_entry(const HeadGroup& group, int first_key) const {
    const int key = first_key + kKeys - kRound + fresh_lane_index();
    return group.table_entry<Config>(p_, key, group.used_keys<Config>(p_));
  }

  // Goes backwards as the tiles do, so the `entry` that it reads ahead is the next tile's first.
  KC_DEVICE void gather(const HeadGroup& group, int first_key, uint32_t& entry) const {
    const KeyRange in_use = group.used_keys<Config>(p_);
    ring_.wait_empty(at_);
#pragma unroll 1
    for (int row = kKeys - kRound; row >= 0; row -= kRound) {
      const int lane = fresh_lane_index(), key = first_key + row + lane;
      const KV* source =
          group.key_row<KV>(kIsKeys ? p_.k : p_.v, group.place<Config>(p_, key, entry));
      entry = group.table_entry<Config>(p_, key - kRound, in_use);
      gather_rows<Tile, kRound>(ring_.tile(at_) + row * 128,
                                in_use.contains(key) ? source : nullptr,
                                kIsKeys ? p_.head_dim_qk : p_.head_dim_v, p_.narrow_kv, lane);
    }
    announce_copies(ring_.full(at_));
  }

  const KernelParams& p_;
  const TensorMaps& maps_;
  Ring ring_;
  typename Ring::At at_;
};

}  // namespace kernelcut::sm90
