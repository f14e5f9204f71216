// The online softmax of a block over a range of keys.
#pragma once

#include "sycl/attention/missing_keys.h"
#include "sycl/attention/products.h"
#include "sycl/attention/splits.h"
#include "sycl/attention/tiles.h"

namespace kernelcut::xpu {

// A sub-group keeps a few rows. Its lanes take keys for the scores, and dims for the product with
// V: lane l holds the dims l, l + kLanes, and so on.
template <class Config>
class TileWalk {
 public:
  KC_INLINE TileWalk(const AttentionParams& p, const BlockOf<Config>& block, const WorkItem& me,
                     Tiles<Config>& tiles)
      : p_(p),
        block_(block),
        me_(me),
        tiles_(tiles),
        finder_(p, block),
        score_(p, block.sequence, block.kv_head) {
    if (tiles.terms(p) > 1) {
      const float q_descale = p.q_descale.at(block.sequence.index, block.kv_head, 1.0f);
      score_.scale = p.softmax_scale * q_descale / (p.softcap ? p.softcap : 1.0f);
    }
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Row row = block.row(p, first_row() + r);
      position_[r] = block.sequence.position(row.query);
      seen_[r] = block.sequence.visible(p, row.query, row.query);
      slope_[r] = p.alibi_slopes.at(block.sequence.index, row.head, 0.0f);
      max_[r] = -kInfinity;
    }
  }

  // The whole work-group calls this.
  KC_INLINE void add(const KeyTiles<Config::kBlockKeys>& keys) {
    tiles_.load_queries(p_, block_, me_);
    keys.for_each([&](int first) {
      const bool attends = first_row() < block_.rows && first < seen_[kRows - 1].end &&
                           first + kKeys > seen_[0].begin;
      with_key(keys.range, first + tiles_.place_of(me_),
               [&](KeyPlace at) { tiles_.load_key(p_, block_, me_, at); });
      if (!kTakeTurns) load_values(keys.range, first);
      me_.sync_group();
      const bool sees_all = attends && weigh(first);
      if constexpr (kTakeTurns) {
        me_.sync_group();
        load_values(keys.range, first);
        me_.sync_group();
      }
      if (attends) add_values(sees_all);
      me_.sync_group();
    });
  }

  KC_INLINE void end(const Splits& splits, const MissingKeys<BlockOf<Config>>& missing) {
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float sum = me_.sum_over_lanes(sum_[r]);
      if (first_row() + r >= block_.rows) break;
      const Row row = block_.row(p_, first_row() + r);
      const auto target = splits.end<typename Config::O>(p_, block_, me_, row, max_[r],
                                                         missing.spoil(sum, row), me_.lane() == 0);
      // A loop, since a device's translation takes as long as its code is.
      float values[kColumns];
      KC_UNROLL
      for (int c = 0; c < kColumns; ++c) values[c] = values_[r][c];
      KC_NO_UNROLL
      for (int d = me_.lane(), c = 0; d < p_.head_dim_v; d += kLanes) target.put(d, values[c++]);
    }
  }

 private:
  static constexpr int kRows = Config::kSubGroupRows, kKeys = Config::kBlockKeys;
  static constexpr int kKeysPerLane = kKeys / kLanes, kColumns = Config::kHeadDimV / kLanes;
  static constexpr bool kTakeTurns = Tiles<Config>::kTakeTurns;

  KC_INLINE int first_row() const { return me_.sub_group() * kRows; }

  // A key outside the range repeats the nearest inside, since idle lanes make every store slower.
  template <class Load>
  KC_INLINE void with_key(KeyRange range, int key, Load load) const {
    const int inside = clamp_to(key, range.begin, range.end - 1);
    if (finder_.exists(inside)) load(finder_.place(inside));
  }

  KC_INLINE void load_values(KeyRange range, int first_key) {
    KC_NO_UNROLL
    for (int place = me_.sub_group(); place < kKeys; place += Config::kSubGroups) {
      with_key(range, first_key + place,
               [&](KeyPlace at) { tiles_.load_value(p_, block_.kv_head, me_, at, place); });
    }
  }

  // Calls visit(r, c) for each of this lane's scores.
  template <class Visit>
  KC_INLINE static void for_each_score(Visit visit) {
    KC_UNROLL
    for (int i = 0; i < kRows * kKeysPerLane; ++i) visit(i / kKeysPerLane, i % kKeysPerLane);
  }

  // Makes room for logits up to `top`, and returns what to subtract from them.
  KC_INLINE float raise(int r, float top) {
    const float raised = sycl::fmax(max_[r], top), base = finite_base(raised);
    const float shrink = Math::exp(max_[r] - base);
    max_[r] = raised;
    sum_[r] *= shrink;
    KC_UNROLL
    for (int c = 0; c < kColumns; ++c) values_[r][c] *= shrink;
    return base;
  }

  KC_INLINE bool has_biases() const { return !Config::kSparse && p_.masks.by_key; }

  // Leaves them where the weights will go.
  KC_INLINE void find_biases(int first_key) {
    KC_NO_UNROLL
    for (int index = first_row(); index < first_row() + kRows; ++index) {
      const Row row = block_.row(p_, index);
      const RowMask mask(p_, block_.sequence, row.query, row.head);
      KC_NO_UNROLL
      for (int place = me_.lane(); place < kKeys; place += kLanes) {
        tiles_.weights[index][place] = mask.bias(first_key + place);
      }
    }
  }

  // Leaves the weights in local memory, and returns whether every row sees every key.
  KC_INLINE bool weigh(int first_key) {
    const int lane = me_.lane();
    auto* const weights = tiles_.weights + first_row();
    float scores[kRows][kKeysPerLane] = {};
    bool seen[kRows][kKeysPerLane];
    add_product<false>(scores, tiles_.queries + first_row(), tiles_.keys(), lane, p_.score_dims());
    for_each_score([&](int r, int c) {
      const int key = first_key + lane + c * kLanes;
      scores[r][c] = score_(scores[r][c], slope_[r], static_cast<float>(position_[r] - key));
      seen[r][c] = seen_[r].contains(key) && finder_.exists(key);
    });
    bool sees_all = seen_[0].covers(first_key, kKeys) && seen_[kRows - 1].covers(first_key, kKeys);
    if (has_biases()) {
      find_biases(first_key);
      for_each_score([&](int r, int c) {
        const float bias = weights[r][lane + c * kLanes];
        scores[r][c] += bias;
        seen[r][c] &= bias != -kInfinity;
      });
    }
    if (Config::kSparse || has_biases()) {
      for_each_score([&](int r, int c) { sees_all &= seen[r][c]; });
      sees_all = me_.in_all_lanes(sees_all);
    }
    KC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float top = -kInfinity;
      KC_UNROLL
      for (int c = 0; c < kKeysPerLane; ++c) {
        if (!seen[r][c]) scores[r][c] = -kInfinity;
        top = sycl::fmax(top, scores[r][c]);
      }
      const float base = raise(r, me_.max_over_lanes(top));
      KC_UNROLL
      for (int c = 0; c < kKeysPerLane; ++c) {
        const float weight = Math::exp(scores[r][c] - base);
        sum_[r] += weight;
        weights[r][lane + c * kLanes] = seen[r][c] ? weight : kUnseen;
      }
    }
    me_.sync_lanes();
    return sees_all;
  }

  KC_INLINE void add_values(bool sees_all) {
    const auto* weights = tiles_.weights + first_row();
    if (sees_all) return add_product<false>(values_, weights, tiles_.values(), me_.lane(), kKeys);
    add_product<true>(values_, weights, tiles_.values(), me_.lane(), kKeys);
  }

  const AttentionParams& p_;
  const BlockOf<Config>& block_;
  const WorkItem& me_;
  Tiles<Config>& tiles_;
  KeyFinder<Config> finder_;
  ScoreRule<Math> score_;
  int position_[kRows];
  KeyRange seen_[kRows];
  float slope_[kRows];

  float max_[kRows];
  float sum_[kRows] = {};               // of exp(score - max), over this lane's keys
  float values_[kRows][kColumns] = {};  // the sum of exp(score - max) * v
};

}  // namespace kernelcut::xpu
