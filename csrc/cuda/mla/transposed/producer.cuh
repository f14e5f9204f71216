// The warpgroup that follows the schedule and copies rows to shared memory as they are stored.
// Each warp copies 16 rows of every tile, and of the queries.
#pragma once

#include "cuda/mla/row_loads.cuh"
#include "cuda/mla/segments.cuh"
#include "cuda/mla/transposed/shared_memory.cuh"

namespace kernelcut::mla::transposed {

template <class Shape>
class Producer {
 public:
  KC_DEVICE Producer(const Params& p, const Shared<Shape>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  KC_DEVICE void run() {
    for_each_own_segment<Shape>(p_, warp_, shared_.control.progress, [&](Keys keys, Reuse) {
      // The schedule's row blocks have mla::kRows rows, which can be several of this kernel's.
      Segment& segment = keys.segment;
      do {
        load_segment(keys);
        segment.first_row += Shape::kRows;
      } while (Shape::kRows < kRows && segment.first_row % kRows &&
               segment.first_row < segment.group.rows(p_));
    });
    end_segments(shared_, q_at_);
  }

 private:
  using Q = typename Shape::Q;
  using KV = typename Shape::KV;
  using Keys = SegmentKeys<Shape::kSparse>;
  using KeyTiles = typename Shape::Keys;

  KC_DEVICE int lane_row() const { return kWarpRows * warp_ + lane_index() % kWarpRows; }
  KC_DEVICE uint32_t own_rows(uint32_t tile) const { return tile + warp_ * kWarpRows * 128; }

  // The first tile goes ahead of the queries if those of the last segment are still in use.
  KC_DEVICE void load_segment(const Keys& keys) {
    KeyWalk<Keys> walk(p_, keys, lane_row());
    const int before_queries = !shared_.queries.is_empty(q_at_);
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      if (tile == before_queries) load_queries(keys.segment);
      if (tile == keys.segment.tiles) return;
      load_tile(walk.next(p_, keys));
    }
  }

  KC_DEVICE void load_queries(const Segment& segment) {
    using Latent = Tile<Q, Shape::kRows, Shape::kMainDims>;
    announce_segment(shared_, q_at_, segment);
    if (kWarpRows * warp_ < Shape::kRows) {
      const auto row_of = [&](const TensorView& q) {
        return segment.group.row_of<const Q, Shape>(p_, q, segment.first_row + lane_row());
      };
      const uint32_t target = own_rows(shared_.queries.tile(q_at_));
      copy_rows<Shape::kRows, Shape::kMainDims>(target, row_of(p_.terms.q_main), p_.narrow_q);
      copy_rows<Shape::kRows, kRopeDims>(target + Latent::kBytes, row_of(p_.terms.q_rest),
                                         p_.narrow_q);
    }
    arrive_with_copies(shared_.queries.full(q_at_));
    q_at_.advance();
  }

  KC_DEVICE void load_tile(Key key) {
    const KV* latent = key.row<KV>(p_.terms.k_main);
    const KV* rope = key.row<KV>(p_.terms.k_rest);
    const uint32_t present = __ballot_sync(kAllLanes, key.exists), tile = shared_.keys.tile(at_);
    const bool narrow = !Shape::kScaled && p_.narrow_kv;
    shared_.keys.wait_empty(at_);
    if (Shape::kSparse && lane_index() == 0) shared_.control.present[at_.stage][warp_] = present;
    copy_rows<kKeys, Shape::kMainDims>(own_rows(tile), latent, narrow);
    constexpr int kRopeWidth = kRopeDims * sizeof(typename Shape::Rope) / sizeof(KV);
    copy_rows<kKeys, kRopeWidth>(own_rows(tile) + KeyTiles::kRopeAt, rope, narrow);
    constexpr RowLayout kLayout = Shape::layout();
    const void* descales =
        reinterpret_cast<const char*>(latent) + kLayout.to_descales(key.place.slot, p_.page_size);
#pragma unroll
    for (int pair = 0; pair < KeyTiles::kDescaleWords; pair += 2) {
      const int word = pair + lane_index() / kWarpRows;
      copy_async<4>(KeyTiles::descale(tile, word, lane_row()),
                    static_cast<const uint32_t*>(descales) + word, key.exists);
    }
    arrive_with_copies(shared_.keys.full(at_));
    at_.advance();
  }

  const Params& p_;
  const Shared<Shape>& shared_;
  int warp_;
  typename Shared<Shape>::Queries::At q_at_;
  typename Shared<Shape>::Keys::At at_;
};

}  // namespace kernelcut::mla::transposed
