// The warpgroup that follows the schedule and fills shared memory. Each warp loads 16 rows of every
// tile, and of the queries.
#pragma once

#include "cuda/mla/row_loads.cuh"
#include "cuda/mla/segments.cuh"

namespace kernelcut::mla {

template <class Config>
class Producer {
 public:
  using T = typename Config::KV;

  KC_DEVICE Producer(const Params& p, const Shared<T>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  KC_DEVICE void run() {
    for_each_own_segment<Config>(p_, warp_, shared_.control.progress,
                                 [&](const Keys& keys, Reuse reuse) { load_segment(keys, reuse); });
    end_segments(shared_, q_at_);
  }

 private:
  static constexpr bool kSparse = Config::kSparse;
  using Keys = SegmentKeys<kSparse>;
  static constexpr int kHalfBytes = Shared<T>::kHalfBytes;

  KC_DEVICE int lane_row() const { return kWarpRows * warp_ + lane_index() % kWarpRows; }
  KC_DEVICE uint32_t own_rows(uint32_t tile) const { return tile + warp_ * kWarpRows * 128; }

  KC_DEVICE void load_segment(const Keys& keys, Reuse reuse) {
    KeyWalk<Keys> walk(p_, keys, lane_row());
    load_queries(keys.segment);
    Key key = walk.next(p_, keys);
#pragma unroll 1
    for (int tiles = keys.segment.tiles; tiles > 0; --tiles, at_.advance()) {
      const bool boxed = boxes_serve(key);
      const T *latent = key.row<T>(p_.terms.k_main), *rope = key.row<T>(p_.terms.k_rest);
      const T* right = key.row<T>(p_.terms.k_main, kHalfDims);
      shared_.left.wait_empty(at_);
      if constexpr (kSparse) mark_present(key);
      if (boxed) {
        load_boxes(shared_.left, key, 0, reuse);
      } else {
        copy_rows<kKeys, kHalfDims>(own_rows(shared_.left.tile(at_)), latent);
        copy_rows<kKeys, kRopeDims>(own_rows(shared_.left.tile(at_)) + kHalfBytes, rope);
        arrive_with_copies(shared_.left.full(at_));
      }
      const Key next = walk.next(p_, keys);

      shared_.right.wait_empty(at_);
      if (boxed) {
        load_boxes(shared_.right, key, kHalfDims, reuse);
      } else {
        copy_rows<kKeys, kHalfDims>(own_rows(shared_.right.tile(at_)), right);
        arrive_with_copies(shared_.right.full(at_));
      }
      key = next;
    }
  }

  KC_DEVICE void load_queries(const Segment& segment) {
    const int row = segment.first_row + lane_row();
    const T* latent = segment.group.row_of<const T, Config>(p_, p_.terms.q_main, row);
    const T* rope = segment.group.row_of<const T, Config>(p_, p_.terms.q_rest, row);
    announce_segment(shared_, q_at_, segment);
    const uint32_t target = own_rows(shared_.queries.tile(q_at_));
    copy_rows<kRows, kLatentDims>(target, latent);
    copy_rows<kRows, kRopeDims>(target + 2 * kHalfBytes, rope);
    arrive_with_copies(shared_.queries.full(q_at_));
    q_at_.advance();
  }

  KC_DEVICE void mark_present(Key key) const {
    const uint32_t present = __ballot_sync(kAllLanes, key.exists);
    if (lane_index() == 0) shared_.control.present[at_.stage][warp_] = present;
  }

  // TMA would also fetch the slots that are not in use, which may hold NaN.
  KC_DEVICE bool boxes_serve(Key key) const {
    return !kSparse && p_.has_maps && __all_sync(kAllLanes, key.exists);
  }

  template <class Ring>
  KC_DEVICE void load_boxes(const Ring& ring, Key key, int first_dim, Reuse reuse) const {
    using Tile = typename Ring::Tile;
    const KeyPlace first = {uniform(key.place.page), uniform(key.place.slot)};
    if (elect_one()) {
      ring.full(at_).expect_bytes(Tile::kBlocks * kWarpRows * 128);
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        const bool rope = 64 * block == kHalfDims;
        load_key_box(own_rows(ring.tile(at_)) + block * Tile::kBlockBytes,
                     rope ? p_.rope_map : p_.latent_map, ring.full(at_),
                     rope ? 0 : first_dim + 64 * block, first, reuse);
      }
    }
    ring.full(at_).arrive();
  }

  const Params& p_;
  const Shared<T>& shared_;
  int warp_;
  typename Shared<T>::Queries::At q_at_;
  typename Shared<T>::At at_;
};

}  // namespace kernelcut::mla
