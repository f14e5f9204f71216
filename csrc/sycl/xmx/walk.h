// The online softmax of a block on the matrix engine.
//
// Both products are transposed: scores = K Q', and out' = V' weights. So a lane holds one row from
// start to end. Its softmax needs no other lane, and its scores are already laid out as the second
// product takes them. Where a row's sums would not fit a lane's registers, or where the rows are
// too few to load the tiles, several sub-groups repeat the scores and each keep a part of V's dims.
#pragma once

#include "sycl/attention/missing_keys.h"
#include "sycl/attention/splits.h"
#include "sycl/xmx/tiles.h"

namespace kernelcut::xmx {

template <class Config, class Engine>
class RowWalk {
 public:
  using Memory = Tiles<Config, Engine::kEmulated>;
  using Block = typename Memory::Block;
  using Target = xpu::Splits::Target<typename Config::O>;
  static constexpr int kKeys = Config::kBlockKeys, kDims = Config::kHeadDimV / Config::kValueParts;

  KC_INLINE RowWalk(const AttentionParams& p, const Block& block, const WorkItem& me, Memory& tiles)
      : p_(p),
        block_(block),
        me_(me),
        tiles_(tiles),
        first_index_(me.sub_group() / Config::kValueParts * Engine::kLanes),
        first_dim_(me.sub_group() % Config::kValueParts * kDims),
        row_(block.row(p, first_index_ + me.lane())),
        seen_(block.sequence.visible(p, row_.query, row_.query)),
        score_(p, block.sequence, block.kv_head) {}

  // The whole work-group calls this.
  KC_INLINE void run(const xpu::Splits& splits) {
    const xpu::KeyTiles<kKeys> keys = splits.share<kKeys>(block_.keys(p_), me_);
    bool left_out = false;
    tiles_.load_queries(p_, block_, me_);
    keys.for_each([&](int first) {
      left_out |= tiles_.load_keys(p_, block_, me_, first, keys.range);
      me_.sync_group();
      const bool attends = first < seen_.end && first + kKeys > seen_.begin;
      if (first_index_ < block_.rows && me_.in_any_lane(attends)) add_tile(first);
      me_.sync_group();
    });
    left_out = me_.in_any_item(left_out);
    const xpu::MissingKeys missing(p_, block_, me_, keys.range);

    if (first_index_ + me_.lane() >= block_.rows) return;
    sum_ = missing.spoil(sum_, row_);
    const Target target =
        splits.end<typename Config::O>(p_, block_, me_, row_, max_, sum_, first_dim_ == 0);
    write(target);
    if (left_out) add_what_is_not_finite(intersect(keys.range, seen_), target);
  }

 private:
  using Q = typename Config::Q;
  using Scores = FragmentC[kKeys / kHeight];

  KC_INLINE static float exp(float x) { return sycl::exp2(x * kLog2E); }

  KC_INLINE void add_tile(int first_key) {
    Scores scores = {};
    KC_NO_UNROLL
    for (int step = 0; step < Memory::kSteps; ++step) {
      const FragmentB query = tiles_.queries[step][first_index_ + me_.lane()];
      KC_UNROLL
      for (int i = 0; i < kKeys / kHeight; ++i) {
        scores[i] = Engine::template multiply<Q>(tiles_.keys[step][i], query, scores[i], me_);
      }
    }
    p_.general ? score_in_full(scores, first_key) : score_plainly(scores, first_key);

    FragmentB weights[kKeys / kDepth];
    const float shrink = weigh(scores, weights);
    const auto* const slabs = tiles_.values + first_dim_ / kHeight;
    KC_UNROLL
    for (int i = 0; i < kDims / kHeight; ++i) {
      values_[i] *= shrink;
      KC_UNROLL
      for (int step = 0; step < kKeys / kDepth; ++step) {
        values_[i] = Engine::template multiply<Q>(slabs[i][step], weights[step], values_[i], me_);
      }
    }
  }

  KC_INLINE void score_plainly(Scores& scores, int first_key) const {
    KC_UNROLL
    for (int i = 0; i < kKeys / kHeight; ++i) scores[i] *= score_.scale;
    if (seen_.covers(first_key, kKeys)) return;
    KC_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      if (!seen_.contains(first_key + i)) scores[i / kHeight][i % kHeight] = -kInfinity;
    }
  }

  KC_INLINE void score_in_full(Scores& scores, int first_key) const {
    const Sequence& s = block_.sequence;
    const RowMask mask(p_, s, row_.query, row_.head);
    const float slope = p_.alibi_slopes.at(s.index, row_.head, 0.0f);
    KC_NO_UNROLL
    for (int i = 0; i < kKeys / kHeight; ++i) {
      // The fragments take turns at the front, since an index would put them in memory.
      FragmentC front = scores[0];
      KC_NO_UNROLL
      for (int m = 0; m < kHeight; ++m) {
        const int key = first_key + i * kHeight + m;
        const float bias = mask.bias(key), distance = s.position(row_.query) - key;
        const float score = score_(float{front.s0}, slope, distance) + bias;
        front = front.s12345670;
        front.s7 = bias == -kInfinity ? bias : score;
      }
      KC_UNROLL
      for (int j = 1; j < kKeys / kHeight; ++j) scores[j - 1] = scores[j];
      scores[kKeys / kHeight - 1] = front;
    }
  }

  // Returns the factor of the sums so far.
  KC_INLINE float weigh(const Scores& scores, FragmentB (&weights)[kKeys / kDepth]) {
    float top = max_;
    KC_UNROLL
    for (int i = 0; i < kKeys; ++i) top = sycl::fmax(top, scores[i / kHeight][i % kHeight]);
    const float base = finite_base(top), shrink = exp(max_ - base);
    max_ = top;
    sum_ *= shrink;
    KC_UNROLL
    for (int i = 0; i < kKeys; i += 2) {
      const float even = exp(scores[i / kHeight][i % kHeight] - base);
      const float odd = exp(scores[i / kHeight][i % kHeight + 1] - base);
      sum_ += even + odd;
      weights[i / kDepth][i % kDepth / 2] = nearest_bits<Q>(even) | nearest_bits<Q>(odd) << 16;
    }
    return shrink;
  }

  KC_INLINE void write(const Target& target) const {
    KC_UNROLL
    for (int i = 0; i < kDims / kHeight; ++i) {
      const int d = first_dim_ + i * kHeight;
      if (d >= p_.head_dim_v) continue;
      if (target.state) {
        *reinterpret_cast<FragmentC*>(target.state + d) = values_[i];
        continue;
      }
      KC_UNROLL
      for (int m = 0; m < kHeight; ++m) {
        target.out[d + m] = rounded<Q>(values_[i][m] * target.factor);
      }
    }
  }

  // What the tiles left out of V. Any weight gives the same infinity or NaN.
  KC_INLINE void add_what_is_not_finite(KeyRange keys, const Target& target) const {
    const RowMask mask(p_, block_.sequence, row_.query, row_.head);
    const int end = sycl::min(first_dim_ + kDims, p_.head_dim_v);
    for (int key = keys.begin; key < keys.end; ++key) {
      if (mask.bias(key) == -kInfinity) continue;
      const auto* v = key_row<typename Config::KV>(p_, p_.v, block_.sequence, key, block_.kv_head);
      KC_NO_UNROLL
      for (int d = first_dim_; d < end; ++d) {
        if (!sycl::isfinite(to_float(v[d]))) target.add(d, to_float(v[d]));
      }
    }
  }

  const AttentionParams& p_;
  const Block& block_;
  const WorkItem& me_;
  Memory& tiles_;
  int first_index_;  // the row of this sub-group's lane 0
  int first_dim_;
  xpu::Row row_;
  KeyRange seen_;
  ScoreRule<xpu::Math> score_;

  float max_ = -kInfinity;
  float sum_ = 0.0f;                        // of exp(score - max)
  FragmentC values_[kDims / kHeight] = {};  // the sum of exp(score - max) * v
};

}  // namespace kernelcut::xmx
