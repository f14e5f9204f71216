// The online softmax of a block over a range of keys, which prefill and decode both run.
#pragma once

#include "common/rounding.h"
#include "common/softmax.h"
#include "sycl/attention/tiles.h"

namespace kernelcut::xpu {

// A sub-group's rows. Lane l holds the dims l, l + kLanes, and so on.
template <class Config>
struct RowStates {
  static constexpr int kRows = Config::kSubGroupRows, kColumns = Config::kHeadDimV / kLanes;

  float max[kRows];
  float sum[kRows] = {};               // of exp(score - max)
  float values[kRows][kColumns] = {};  // the sum of exp(score - max) * v

  KC_INLINE RowStates() {
    KC_UNROLL
    for (float& each : max) each = -kInfinity;
  }

  // Makes room for logits up to `top`, and returns what to subtract from them.
  KC_INLINE float raise(int r, float top) {
    const float raised = sycl::fmax(max[r], top), base = finite_base(raised);
    const float shrink = Math::exp(max[r] - base);
    max[r] = raised;
    sum[r] *= shrink;
    KC_UNROLL
    for (float& value : values[r]) value *= shrink;
    return base;
  }

  // Calls visit(r, row) for those of the rows that exist.
  template <class Visit>
  KC_INLINE static void for_each(const AttentionParams& p, const Block<Config>& block,
                                 const WorkItem& me, Visit visit) {
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int index = me.sub_group() * kRows + r;
      if (index < block.rows) visit(r, block.row(p, index));
    }
  }

  KC_INLINE void write_out(const AttentionParams& p, const Block<Config>& block,
                           const WorkItem& me) const {
    using O = typename Config::O;
    for_each(p, block, me, [&](int r, Row row) {
      const int token = block.sequence.q_start + row.query;
      const RowEnd end = end_row<Math>(p, block.sequence, row.head, block.kv_head, max[r], sum[r]);
      if (p.lse && me.lane() == 0) p.lse[int64_t{row.head} * p.total_q + token] = end.lse;
      O* out = p.out.row<O>(0, token, row.head);
      KC_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int d = me.lane() + c * kLanes;
        if (d < p.head_dim_v) out[d] = from_float(O{}, values[r][c] * end.factor);
      }
    });
  }
};

template <class Config>
class TileWalk {
 public:
  KC_INLINE TileWalk(const AttentionParams& p, const Block<Config>& block, const WorkItem& me,
                     Tiles<Config>& tiles)
      : p_(p), block_(block), me_(me), tiles_(tiles), score_(p, block.sequence, block.kv_head) {
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Row row = block.row(p, first_row() + r);
      position_[r] = block.sequence.position(row.query);
      seen_[r] = block.sequence.visible(p, row.query, row.query);
      slope_[r] = p.alibi_slopes.at(block.sequence.index, row.head, 0.0f);
    }
  }

  // The whole work-group calls this. Tiles start at multiples of their size, so a row's bits do not
  // depend on the rest of the batch.
  KC_INLINE RowStates<Config> over(KeyRange keys) {
    RowStates<Config> states;
    tiles_.load_queries(p_, block_, me_);
    for (int first = keys.empty() ? keys.end : keys.begin / kKeys * kKeys; first < keys.end;
         first += kKeys) {
      tiles_.load_keys(p_, block_, me_, first, keys);
      me_.sync_group();
      if (first_row() < block_.rows && first < seen_[kRows - 1].end &&
          first + kKeys > seen_[0].begin) {
        weigh(first, states);
        me_.sync_lanes();
        add_values(first, states);
      }
      me_.sync_group();
    }
    KC_UNROLL
    for (float& sum : states.sum) sum = me_.sum_over_lanes(sum);
    return states;
  }

 private:
  static constexpr int kRows = Config::kSubGroupRows, kKeys = Config::kBlockKeys;
  static constexpr int kKeysPerLane = kKeys / kLanes;

  KC_INLINE int first_row() const { return me_.sub_group() * kRows; }

  // Leaves the weights in local memory. Each lane adds its own keys' to the sums.
  KC_INLINE void weigh(int first_key, RowStates<Config>& states) {
    const int lane = me_.lane();
    float scores[kRows][kKeysPerLane] = {};
    add_product<kRows>(scores, tiles_.queries + first_row(), tiles_.keys, lane,
                       {0, p_.head_dim_qk});
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float top = -kInfinity;
      KC_UNROLL
      for (int c = 0; c < kKeysPerLane; ++c) {
        const int key = first_key + lane + c * kLanes;
        const float score = score_(scores[r][c], slope_[r], static_cast<float>(position_[r] - key));
        scores[r][c] = seen_[r].contains(key) ? score : -kInfinity;
        top = sycl::fmax(top, scores[r][c]);
      }
      const float base = states.raise(r, me_.max_over_lanes(top));
      KC_UNROLL
      for (int c = 0; c < kKeysPerLane; ++c) {
        const float weight = Math::exp(scores[r][c] - base);
        states.sum[r] += weight;
        tiles_.weights[first_row() + r][lane + c * kLanes] = weight;
      }
    }
  }

  KC_INLINE void add_values(int first_key, RowStates<Config>& states) {
    const auto* weights = tiles_.weights + first_row();
    if (seen_[0].covers(first_key, kKeys) && seen_[kRows - 1].covers(first_key, kKeys)) {
      return add_product<kRows>(states.values, weights, tiles_.values, me_.lane(), {0, kKeys});
    }
    // Row by row, because a weight of 0 would not hide a NaN in V.
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const KeyRange places{clamp_to(seen_[r].begin - first_key, 0, kKeys),
                            clamp_to(seen_[r].end - first_key, 0, kKeys)};
      add_product<1>(states.values + r, weights + r, tiles_.values, me_.lane(), places);
    }
  }

  const AttentionParams& p_;
  const Block<Config>& block_;
  const WorkItem& me_;
  Tiles<Config>& tiles_;
  ScoreRule<Math> score_;
  int position_[kRows];
  KeyRange seen_[kRows];
  float slope_[kRows];
};

}  // namespace kernelcut::xpu
