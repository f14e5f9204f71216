// The warpgroup that scores each tile, takes its softmax, and sums the left half of V.
#pragma once

#include "cuda/mla/consumer.cuh"
#include "cuda/mla/poison.cuh"

namespace kernelcut::mla {

template <class Config>
class Leader {
 public:
  using T = typename Config::KV;

  KC_DEVICE Leader(const Params& p, const Shared<T>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  KC_DEVICE void run() {
    for_each_segment(shared_, [&](const Segment& segment, int tiles, auto q_at) {
      attend(segment, tiles, shared_.queries.empty(q_at));
    });
  }

 private:
  static constexpr bool kSparse = Config::kSparse;
  using QueryTile = typename Shared<T>::Queries::Tile;
  using LeftOperand = Operand<typename Shared<T>::Left::Tile>;
  static constexpr int kEarlySteps =
      1;  // of the product with V, started before the rest is weighed

  KC_DEVICE void attend(const Segment& segment, int tiles, Barrier queries_empty) {
    const float row_scale = kLog2E * p_.softmax_scale;
    const KeyRange common = seen_by_all(segment);
    SteppedSoftmax<T> softmax;
    HalfOutput<Config> output;
#pragma unroll 1
    for (int key = uniform(segment.first_key); tiles > 0; --tiles, key += kKeys, at_.advance()) {
      Scores s;
      const LeftOperand left(uniform(shared_.left.tile(at_)));
      score(s, left);
      float scale[2] = {row_scale, row_scale};
      const bool whole = kSparse ? ~shared_.present(at_) == 0 : common.covers(key, kKeys);
      if (__builtin_expect(!whole || !(row_scale > 0.0f), 0)) mask(segment, key, s, scale);
      softmax.settle_max(s, scale, [&](const float (&factor)[2]) { output.scale(factor); });
      if (__builtin_expect(tiles == 1 && uniform(may_miss_keys<Config>(p_, segment.group)), 0)) {
        spoil_rows_that_miss_keys(segment, softmax.sum);
      }

      // A product that reads registers holds up the warp until the one before it is done, so the
      // follower gets its weights first.
      uint4 early[kEarlySteps], late[kSteps - kEarlySteps];
      weigh<0>(softmax, s, scale, early);
      output.template start_steps<0>(left, early);
      weigh<kEarlySteps>(softmax, s, scale, late);
      hand_over(softmax);
      output.template start_steps<kEarlySteps>(left, late);
      queries_empty.arrive(tiles == 1);
      output.finish_tile(shared_.left.empty(at_));
    }
    output.store(p_, segment, warp_, 0, softmax.max, softmax.sum);
  }

  // Which row of the block this lane's row r is.
  KC_DEVICE int own_row(int r) const { return kWarpRows * warp_ + fresh_lane_index() / 4 + 8 * r; }

  // A row's sum is that of its four lanes, and two of them look for each row.
  KC_DEVICE void spoil_rows_that_miss_keys(const Segment& segment, float (&sums)[2]) const {
    const int r = fresh_lane_index() % 2, row = segment.first_row + own_row(r);
    const bool misses = misses_key<Config>(p_, segment.group, row, segment.keys());
    sums[0] = misses && r == 0 ? kNaN : sums[0], sums[1] = misses && r == 1 ? kNaN : sums[1];
    __syncwarp();
  }

  KC_DEVICE KeyRange seen_by_all(const Segment& segment) const {
    const HeadGroup& group = segment.group;
    return {uniform(group.visible(p_, segment.first_row + kRows - 1, 1).begin),
            uniform(group.visible(p_, segment.first_row, 1).end)};
  }

  KC_DEVICE void mask(const Segment& segment, int first_key, Scores& s, float (&scale)[2]) const {
    if constexpr (kSparse) {
      to_masked_logits(s, scale, {shared_.present(at_), shared_.present(at_)});
    } else {
      const HeadGroup& group = segment.group;
      // The keys that no row sees were loaded as zeros, so the rows of one query are safe.
      if (group.query(p_, segment.first_row) != group.query(p_, segment.first_row + kRows - 1)) {
        clear_poison<T, Shared<T>::kHalfBytes>(s, shared_.left.tile(at_), shared_.right.tile(at_));
      }
      const auto seen = [&](int r) {
        return key_bits(group.visible(p_, segment.first_row + own_row(r), 1), first_key);
      };
      to_masked_logits(s, scale, {seen(0), seen(1)});
    }
  }

  KC_DEVICE void score(Scores& s, const LeftOperand& left) const {
    using Product = Wgmma<T, kKeys, false>;
    constexpr int kHalfSteps = kHalfDims / 16;
    const Operand<QueryTile> q(shared_.queries.tiles);
    const Operand<typename Shared<T>::Right::Tile> right(uniform(shared_.right.tile(at_)));

    shared_.left.wait_full(at_);
    fence_async_proxy();  // for the producer, and for the follower too
    begin_products();
#pragma unroll
    for (int i = 0; i < kRopeDims / 16; ++i) {
      Product::run(s, q.columns(2 * kHalfSteps + i), left.columns(kHalfSteps + i), i > 0);
    }
#pragma unroll
    for (int i = 0; i < kHalfSteps; ++i) Product::run(s, q.columns(i), left.columns(i), true);
    commit_products();
    shared_.right.wait_full(at_);
    fence_async_proxy();
    begin_products();
#pragma unroll
    for (int i = 0; i < kHalfSteps; ++i) {
      Product::run(s, q.columns(kHalfSteps + i), right.columns(i), true);
    }
    commit_products();
    barrier_sync(kHandoverEmpty, 256);  // here, where it costs nothing
    wait_products<0>();
    pin(s);
  }

  template <int kFirst, int kCount>
  KC_DEVICE void weigh(SteppedSoftmax<T>& softmax, const Scores& s, const float (&scale)[2],
                       uint4 (&weights)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      weights[i] = softmax.weigh(s, scale, kFirst + i);
      shared_.control.handover.weights[kFirst + i][threadIdx.x % 128] = weights[i];
    }
  }

  KC_DEVICE void hand_over(const SteppedSoftmax<T>& softmax) const {
    shared_.control.handover.max_and_sum[threadIdx.x % 128] = {softmax.max[0], softmax.max[1],
                                                               softmax.sum[0], softmax.sum[1]};
    barrier_arrive(kHandoverFull, 256);
  }

  const Params& p_;
  const Shared<T>& shared_;
  int warp_;
  typename Shared<T>::At at_;
};

}  // namespace kernelcut::mla
