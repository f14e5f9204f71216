// The warpgroup that scores each tile and takes its softmax. A warp has 16 keys and all the rows.
#pragma once

#include "cuda/mla/poison.cuh"
#include "cuda/mla/segments.cuh"
#include "cuda/mla/transposed/products.cuh"

namespace kernelcut::mla::transposed {

template <class Shape>
class Scorer {
 public:
  KC_DEVICE Scorer(const Params& p, const Shared<Shape>& shared, int warp)
      : p_(p), shared_(shared), rows_(shared.control.rows), warp_(warp) {}

  KC_DEVICE void run() {
    for_each_segment(shared_, [&](const Segment& segment, int tiles, auto q_at) {
      attend(segment, tiles, q_at);
    });
    // Such summers wait for a tile before they read a message.
    if constexpr (Shape::kHoldsValues) shared_.scored(in_).arrive();
    shared_.weights.wait_empty(out_);
    send(Step::kStop);
  }

 private:
  static constexpr int kRows = Shape::kRows, kElements = Shape::kElements;
  static constexpr float kLowest = -3e38f;  // a maximum before any key, which can be subtracted
  using Fragment = typename Shape::Fragment;
  using ByRow = float[kElements / 2];  // a thread's rows, each for two elements of a Fragment

  KC_DEVICE static constexpr int own_row(int element) { return element / 4 * 2 + element % 2; }
  KC_DEVICE int thread() const { return 32 * warp_ + fresh_lane_index(); }
  KC_DEVICE uint32_t present_keys() const { return shared_.control.present[in_.stage][warp_]; }
  KC_DEVICE auto& message() const { return shared_.control.messages[out_.stage]; }

  KC_DEVICE void attend(const Segment& segment, int tiles,
                        typename Shared<Shape>::Queries::At q_at) {
    const uint32_t queries = Shared<Shape>::kQueryStages == 1 ? shared_.queries.tiles
                                                              : uniform(shared_.queries.tile(q_at));
    const float rope_scale = prepare_rows(segment, queries);
    ByRow sums = {};
#pragma unroll 1
    for (int key = uniform(segment.first_key); tiles > 0; --tiles, key += kKeys, in_.advance()) {
      Fragment s;
      shared_.keys.wait_full(in_);
      // Summers that hold values free the stage sooner than the others.
      const uint32_t early = Shape::kHoldsValues ? present_keys() : 0;
      fence_async_proxy();
      KeyProducts<Shape>(queries, uniform(shared_.keys.tile(in_)), warp_).score(s, rope_scale);
      if constexpr (Shape::kHoldsValues) shared_.scored(in_).arrive();
      if (tiles == 1) shared_.queries.empty(q_at).arrive();
      with_row_values(rows_.unit, [&](int i, float unit) { s[i] *= unit; });
      mask(segment, key, Shape::kHoldsValues || !Shape::kSparse ? early : present_keys(), s);
      weigh(s, sums);
    }
    finish(segment, sums);
  }

  KC_DEVICE void weigh(const Fragment& s, ByRow& sums) {
    Fragment exponents;
    const auto subtract_max = [&] {
      with_row_values(rows_.max, [&](int i, float max) { exponents[i] = s[i] - max; });
    };
    subtract_max();
    float tops[4] = {};
#pragma unroll
    for (int i = 0; i < kElements; ++i) tops[i % 4] = fmaxf(tops[i % 4], exponents[i]);
    shared_.weights.wait_empty(out_);
    const bool raises =
        any_scoring_thread(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) > kHeadroom);
    if (__builtin_expect(raises, 0)) raise_max(s, sums), subtract_max();
    store_weights(exponents, sums);
    send(raises ? Step::kShrinkAndAdd : Step::kAdd);
  }

  // Returns the rope's descale as a multiple of the latent part's.
  KC_DEVICE float prepare_rows(const Segment& segment, uint32_t queries) const {
    const ScoreScales scales = score_scales(p_, segment.group.sequence);
#pragma unroll 1
    for (int row = thread() / 4; row < kRows; row += 32) {
      float unit = scales.latent;
      if constexpr (Shape::kWidensKeys) unit *= prepare_query<Shape>(queries, row);
      rows_.unit[row] = unit;
    }
    if (const int row = thread(); row < kRows) {
      rows_.max[row] = kLowest;
      if (!Shape::kSparse) rows_.seen[row] = segment.group.visible(p_, segment.first_row + row, 1);
    }
    finish_edit();
    return scales.rope;
  }

  KC_DEVICE void mask(const Segment& segment, int first_key, uint32_t present, Fragment& s) const {
    if constexpr (Shape::kSparse) {
      if (__builtin_expect(present == 0xffff, 1)) return;
      const uint32_t own = present >> fresh_lane_index() / 4;
#pragma unroll
      for (int i = 0; i < kElements; ++i) s[i] = own >> 8 * is_lower(i) & 1 ? s[i] : -kInfinity;
    } else {
      const KeyRange seen_by_all = {rows_.seen[kRows - 1].begin, rows_.seen[0].end};
      if (__builtin_expect(seen_by_all.covers(first_key, kKeys), 1)) return;
      // The keys that no row sees were loaded as zeros, so the rows of one query are safe.
      if (segment.group.sequence.q_len > 1) {
        constexpr int kHalfBytes = Shape::Keys::Latent::kBytes / 2;
        const uint32_t keys = shared_.keys.tile(in_);
        clear_poison<typename Shape::KV, kHalfBytes>(s, keys, keys + kHalfBytes);
      }
      const int lane = fresh_lane_index(), key = first_key + kWarpRows * warp_ + lane / 4;
#pragma unroll
      for (int i = 0; i < kElements; ++i) {
        const KeyRange seen = rows_.seen[row_offset(i) + 2 * (lane % 4)];
        s[i] = seen.contains(key + 8 * is_lower(i)) ? s[i] : -kInfinity;
      }
    }
  }

  // Gives thread r the result for row r.
  template <class Combine>
  KC_DEVICE float over_keys(ByRow& values, Combine combine) const {
    const int lane = fresh_lane_index();
#pragma unroll 1
    for (int bit = 4; bit < 32; bit *= 2) {
#pragma unroll
      for (float& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    }
#pragma unroll
    for (int i = 0; i < kElements / 2; ++i) {
      if (lane < 4) rows_.of_warps[warp_][i / 2 * 8 + 2 * lane + i % 2] = values[i];
    }
    barrier_sync(kScoringWarps, 128);
    const auto of_warp = [&](int warp) { return rows_.of_warps[warp][thread() % kRows]; };
    return combine(combine(of_warp(0), of_warp(1)), combine(of_warp(2), of_warp(3)));
  }

  KC_DEVICE void raise_max(const Fragment& s, ByRow& sums) const {
    ByRow tops;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      tops[own_row(i)] = is_lower(i) ? fmaxf(tops[own_row(i)], s[i]) : s[i];
    }
    const float top = over_keys(tops, [](float a, float b) { return fmaxf(a, b); });
    if (const int row = thread(); row < kRows) {
      const float before = rows_.max[row], raised = trailing_max(before, top);
      rows_.max[row] = raised, message().factors[row] = exp2_fast(before - raised);
    }
    barrier_sync(kScoringWarps, 128);
    with_row_values(message().factors, [&](int i, float factor) {
      if (!is_lower(i)) sums[own_row(i)] *= factor;
    });
  }

  // The proxy fence is left to the summers, which have time to spare.
  KC_DEVICE void store_weights(const Fragment& exponents, ByRow& sums) const {
    using Tile = typename Shared<Shape>::Weights::Tile;
    const int lane = kRows < 64 ? lane_index() : fresh_lane_index();
    const uint32_t own = shared_.weights.tile(out_) +
                         Tile::offset(lane / 16 * 8 + lane % 8, 2 * warp_ + lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < kElements; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        const float even = exp2_fast(exponents[i]), odd = exp2_fast(exponents[i + 1]);
        sums[own_row(i)] += even, sums[own_row(i + 1)] += odd;
        pairs[i / 2 % 4] = pack<typename Shape::Weight>(even, odd);
      }
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       own + 2 * first * 128),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }

  KC_DEVICE void finish(const Segment& segment, ByRow& sums) {
    float sum = over_keys(sums, [](float a, float b) { return a + b; });
    if (__builtin_expect(may_miss_keys<Shape>(p_, segment.group), 0)) {
      const int row = segment.first_row + thread() % kRows;
      if (misses_key<Shape>(p_, segment.group, row, segment.keys())) sum = kNaN;
      __syncwarp();
    }
    const bool whole = segment.target == Slots::kNone;
    shared_.weights.wait_empty(out_);
    if (const int own = thread(); own < kRows) {
      const int row = segment.first_row + own;
      const bool exists = row < segment.group.rows(p_);
      void* target = nullptr;
      float factor = 1.0f;
      if (exists && whole) {
        target = segment.group.row_of<typename Shape::O>(p_, p_.out, row);
        factor = finish_row(p_, segment.group, row, rows_.max[own], sum, true);
      } else if (exists) {
        PartialRow<kLatentDims>& partial = segment.partial(p_, row);
        partial.max_and_sum = {rows_.max[own], sum};
        target = partial.values;
      }
      message().targets[own] = static_cast<char*>(target), message().factors[own] = factor;
    }
    send(whole ? Step::kStoreOutput : Step::kStorePartial);
  }

  KC_DEVICE void send(Step step) {
    if (threadIdx.x % 128 == 0) message().step = step;
    shared_.weights.full(out_).arrive();
    out_.advance();
  }

  const Params& p_;
  const Shared<Shape>& shared_;
  typename Shared<Shape>::RowStates& rows_;
  int warp_;
  typename Shared<Shape>::Keys::At in_;
  typename Shared<Shape>::Weights::At out_;
};

}  // namespace kernelcut::mla::transposed
