// The warpgroup that follows the schedule and fills shared memory. Each warp loads 16 rows of every
// tile, and of the queries.
#pragma once

#include "cuda/mla/keys.cuh"
#include "cuda/mla/partials.cuh"
#include "cuda/mla/row_loads.cuh"

namespace kernelcut::mla {

template <class Config>
class Producer {
 public:
  using T = Widened<typename Config::KV>;

  KC_DEVICE Producer(const Params& p, const Shared<T>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  KC_DEVICE void run(BlockScratch* scratch) {
    const Schedule<kSparse> schedule(p_);
    const bool records = scratch && warp_ == 0 && lane_index() == 0;
    if (records) scratch->columns = schedule.columns(), scratch->taken_over.parts = 0;
    schedule.for_each_assignment(p_, [&](const Assignment& assignment) {
      const Keys keys(p_, assignment);
      if (keys.segment.group.sequence.q_len == 0) return;
      if (records && assignment.part > 0) scratch->taken_over = keys.segment;
      const bool one_job = keys.segment.group.rows(p_) <= kRows * schedule.columns();
      load_segment(keys, one_job ? Reuse::kNone : Reuse::kLikely);
    });
    publish({});
    shared_.queries.full(q_at_).arrive();
    commit_copies();
    wait_copies<0>();  // a thread must outlive its copies
  }

 private:
  static constexpr bool kSparse = Config::kSparse;
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  using Keys = std::conditional_t<kSparse, SparseKeys, DenseKeys>;
  static constexpr int kHalfBytes = Shared<T>::kHalfBytes;

  KC_DEVICE int lane_row() const { return kWarpRows * warp_ + lane_index() % kWarpRows; }
  KC_DEVICE uint32_t own_rows(uint32_t tile) const { return tile + warp_ * kWarpRows * 128; }

  // FP8 rows are fetched as they are named, so each half is named as soon as its registers are
  // free.
  KC_DEVICE void load_segment(const Keys& keys, Reuse reuse) {
    KeyWalk<Keys> walk(p_, keys, lane_row());
    load_queries(keys.segment);
    Key key = walk.next(p_, keys);
    Rows<KV, T, kHalfDims> left(latent_row(key, 0)), right(latent_row(key, kHalfDims));
    Rows<KV, T, kRopeDims> rope(rope_row(key));
#pragma unroll 1
    for (int tiles = keys.segment.tiles; tiles > 0; --tiles, at_.advance()) {
      const bool boxed = boxes_serve(key);
      shared_.left.wait_empty(at_);
      if constexpr (kSparse) mark_present(key);
      if (boxed) {
        load_boxes(shared_.left, key, 0, reuse);
      } else {
        left.store(own_rows(shared_.left.tile(at_)));
        rope.store(own_rows(shared_.left.tile(at_)) + kHalfBytes);
        left.announce(shared_.left.full(at_));
      }
      Key next = walk.next(p_, keys);
      next.exists &= tiles > 1;
      left = decltype(left)(latent_row(next, 0)), rope = decltype(rope)(rope_row(next));

      shared_.right.wait_empty(at_);
      if (boxed) {
        load_boxes(shared_.right, key, kHalfDims, reuse);
      } else {
        right.store(own_rows(shared_.right.tile(at_)));
        right.announce(shared_.right.full(at_));
      }
      right = decltype(right)(latent_row(next, kHalfDims));
      key = next;
    }
  }

  KC_DEVICE void publish(const Segment& segment) const {
    shared_.queries.wait_empty(q_at_);
    if (warp_ == 0 && lane_index() == 0) shared_.control.segments[q_at_.parity] = segment;
  }

  KC_DEVICE void load_queries(const Segment& segment) {
    const int row = segment.first_row + lane_row();
    const Rows<Q, T, kLatentDims> latent(segment.group.row_of<const Q>(p_, p_.terms.q_main, row));
    const Rows<Q, T, kRopeDims> rope(segment.group.row_of<const Q>(p_, p_.terms.q_rest, row));
    publish(segment);
    const uint32_t target = own_rows(shared_.queries.tile(q_at_));
    latent.store(target);
    rope.store(target + 2 * kHalfBytes);
    rope.announce(shared_.queries.full(q_at_));
    q_at_.advance();
  }

  KC_DEVICE static const KV* row_of(const TensorView& tensor, Key key, int dim) {
    return key.exists ? tensor.row<const KV>(key.place.page, key.place.slot, 0) + dim : nullptr;
  }

  KC_DEVICE const KV* latent_row(Key key, int dim) const {
    return row_of(p_.terms.k_main, key, dim);
  }

  KC_DEVICE const KV* rope_row(Key key) const { return row_of(p_.terms.k_rest, key, 0); }

  KC_DEVICE void mark_present(Key key) const {
    const uint32_t present = __ballot_sync(kAllLanes, key.exists);
    if (lane_index() == 0) shared_.control.present[at_.stage][warp_] = present;
  }

  // TMA would also fetch the slots that are not in use, which may hold NaN.
  KC_DEVICE bool boxes_serve(Key key) const {
    return !kSparse && !kIsFp8<KV> && p_.has_maps && __all_sync(kAllLanes, key.exists);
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
