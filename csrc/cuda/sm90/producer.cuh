// The warpgroup that takes work from the queue and fills shared memory for it.
#pragma once

#include "cuda/sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

template <class Config>
class Producer {
 public:
  KC_DEVICE Producer(const KernelParams& p, const TensorMaps& maps, SharedMemory<Config> shared)
      : p_(p), maps_(maps), shared_(shared), warp_(warp_index()) {}

  // Loads in the order of use: a tile of K goes one step ahead of its V.
  KC_DEVICE void run(Queue* queue) {
    uint32_t step = 0;
    claim(queue, 0);
    if (kQueriesFirst) load_queries(0);
    for (uint32_t item = 0;; ++item) {
      const Work& work = shared_.work(item);
      const int tiles = uniform(work.tiles);
      if (tiles == 0) {
        if (!kQueriesFirst) load_queries(item);
        commit_copies();
        return wait_copies<0>();
      }
#pragma unroll 1
      for (int i = 0; i <= tiles; ++i) {
        if (i < tiles) {
          load(shared_.keys, step + i, work, i, p_.k, maps_.k, p_.head_dim_qk);
        } else {
          claim(queue, item + 1);
          if (kQueriesFirst) load_queries(item + 1);
        }
        if (i > 0) {
          load(shared_.values, step + i - 1, work, i - 1, p_.v, maps_.v, p_.head_dim_v);
        } else if (!kQueriesFirst) {
          load_queries(item);
        }
      }
      step += tiles;
    }
  }

 private:
  using KV = typename Config::KV;
  static constexpr int kKeys = Config::kBlockKeys, kWarpKeys = kKeys / 4;
  // Consumers that keep their queries in registers free the buffer as soon as they start.
  static constexpr bool kQueriesFirst = Config::kQueryInRegisters;

  KC_DEVICE void claim(Queue* queue, uint32_t item) {
    if (warp_ == 0) {
      int number = blockIdx.x;
      if (item > 0 && fresh_lane_index() == 0) number = atomicAdd(&queue->next_item, 1);
      const Work work = find_work<Config>(p_, queue, uniform(number), maps_.box_keys, rank_);
      if (fresh_lane_index() == 0) shared_.work(item) = work;
    }
    barrier_sync(kProducerBarrier, 128);
  }

  KC_DEVICE void load_queries(uint32_t item) const {
    const Work& work = shared_.work(item);
    shared_.queries.wait_empty(item);
    if (work.tiles > 0) {
#pragma unroll 1
      for (int row = 16 * warp_; row < SharedMemory<Config>::kRows; row += 64) {
        gather_rows<typename SharedMemory<Config>::QueryTile, 16>(
            shared_.queries.tile(item), row,
            work.group.row_of<const typename Config::Q>(
                p_, p_.q, work.first_row + row + fresh_lane_index() % 16),
            p_.head_dim_qk, p_.narrow_q);
      }
      shared_.queries.full(item).expect_copies();
    }
    shared_.queries.full(item).arrive();
  }

  template <class Tile, int kStages>
  KC_DEVICE void load(const Ring<Tile, kStages>& ring, uint32_t use, const Work& work, int tile,
                      const TensorView& tensor, const CUtensorMap& map, int dims) const {
    constexpr bool kWiden = sizeof(typename Tile::Element) != sizeof(KV);
    const HeadGroup& group = work.group;
    const int first_key = work.last_key_tile - tile * kKeys;
    if (!kWiden && uniform(work.boxed.contains(tile))) {
      load_boxes(ring, use, group, first_key, map);
    } else {
      const int key = first_key + warp_ * kWarpKeys + fresh_lane_index();
      const int page = group.key_page(p_, key, group.sequence.used_keys(p_));
      const KV* row = group.key_row<KV>(p_, tensor, page, key);
      if constexpr (kWiden) {
        load_widened(ring, use, row, dims);
      } else {
        ring.wait_empty(use);
        gather_rows<Tile, kWarpKeys, Reuse::kLikely, false>(ring.tile(use), warp_ * kWarpKeys, row,
                                                            dims, p_.narrow_kv);
        ring.full(use).expect_copies();
      }
    }
    ring.full(use).arrive();
  }

  template <class Tile, int kStages>
  KC_DEVICE void load_boxes(const Ring<Tile, kStages>& ring, uint32_t use, const HeadGroup& group,
                            int first_key, const CUtensorMap& map) const {
    const int box = maps_.box_keys, head = uniform(group.kv_head);
    const int lane_key = first_key + (warp_ + 4 * fresh_lane_index()) * box;
    const int lane_page = group.key_page(p_, lane_key, {first_key, first_key + kKeys});
    const int lane_slot = group.key_slot(p_, lane_key);
    ring.wait_empty(use);
#pragma unroll 1
    for (int row = warp_ * box, lane = 0; row < kKeys; row += 4 * box, ++lane) {
      const int page = __shfl_sync(kAllLanes, lane_page, lane);
      const int slot = __shfl_sync(kAllLanes, lane_slot, lane);
      if (!elect_one()) continue;
      ring.full(use).expect_bytes(Tile::kBlocks * box * 128);
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        load_box(ring.tile(use) + block * Tile::kBlockBytes + row * 128, map, ring.full(use),
                 block * 128 / sizeof(KV), slot, head, page);
      }
    }
  }

  // FP8 passes through registers, which are filled before the buffer is free.
  template <class Tile, int kStages>
  KC_DEVICE void load_widened(const Ring<Tile, kStages>& ring, uint32_t use, const KV* lane_row,
                              int dims) const {
    using Wide = typename Tile::Element;
    constexpr int kPasses = kWarpKeys / 4;
    const int chunk = fresh_lane_index() % 8;
    uint2 raw[kPasses][Tile::kBlocks];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const KV* row = shuffle_pointer(lane_row, 4 * pass + fresh_lane_index() / 8);
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        raw[pass][block] = load_or_zero<uint2>(row, 64 * block + 8 * chunk, dims);
      }
    }
    ring.wait_empty(use);
    const int row = warp_ * kWarpKeys + fresh_lane_index() / 8;
    const uint32_t target[] = {ring.tile(use) + Tile::offset(row, chunk),
                               ring.tile(use) + Tile::offset(row + 4, chunk)};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        store_shared(target[pass % 2] + pass / 2 * 1024 + block * Tile::kBlockBytes,
                     widen<Wide, KV>(raw[pass][block].x), widen<Wide, KV>(raw[pass][block].y));
      }
    }
    fence_async_proxy();
  }

  const KernelParams& p_;
  const TensorMaps& maps_;
  SharedMemory<Config> shared_;
  int warp_, rank_ = 0;
};

}  // namespace kernelcut::sm90
