// Online softmax over the accumulators of a tensor core.
//
// A warp holds 16 rows. Element 4j + 2r + c of a thread's array is row lane / 4 + 8r and column
// 8j + 2 (lane % 4) + c, under mma.sync and wgmma alike. Logits are kept in base 2.
#pragma once

#include "common/softmax.h"
#include "cuda/common/convert.cuh"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

KC_DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }
KC_DEVICE constexpr int column_of_element(int i) { return i / 4 * 8 + i % 2; }

template <int kCount>
KC_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor[row_of_element(i)];
}

// What turns a dot product into a logit.
KC_DEVICE float logit_scale(const KernelParams& p, const HeadGroup& group) {
  return kLog2E * score_scale(p, group.sequence, group.kv_head);
}

KC_DEVICE float alibi_slope(const KernelParams& p, const HeadGroup& group, int row) {
  return kLog2E * p.alibi_slopes.at(group.sequence.index, group.head(p, row), 0.0f);
}

// tanh from ex2: tanh.approx is good to 2^-11 only, which a cap of 50 magnifies.
KC_DEVICE float soft_cap(const KernelParams& p, float logit) {
  const float cap = kLog2E * p.softcap, growth = 2.0f * reciprocal_fast(p.softcap);
  return fmaf(-2.0f * cap, reciprocal_fast(exp2_fast(growth * logit) + 1.0f), cap);
}

// Weights are of type Weight, for tiles of kKeys keys.
template <class Weight, int kKeys>
class Softmax {
 public:
  static constexpr int kCount = kKeys / 2;
  using Scores = float[kCount];
  using Weights = uint4[kKeys / 16];  // the left operands of the product with V

  float max[2] = {-kInfinity, -kInfinity};  // may trail the true one; the same in a row's lanes
  float sum[2] = {0.0f, 0.0f};              // this lane's share, until reduce_sums()

  // `unit` is what one stands for in this lane's two rows of the queries.
  KC_DEVICE Softmax(const KernelParams& p, const HeadGroup& group, int first_row,
                    float2 unit = {1.0f, 1.0f}) {
    const float scale = logit_scale(p, group);
    scale_[0] = scale * unit.x, scale_[1] = scale * unit.y;
    const bool plain = p.softcap == 0.0f && !p.alibi_slopes.data;
    plain_keys_ = {group.visible(p, first_row + 15, 1).begin,
                   plain ? group.visible(p, first_row, 1).end : 0};
  }

  // The quick way to weigh the tile of keys from first_key on: against the maximum so far, in one
  // pass that runs at the speed of the exponents. Returns false if the tile needs a mask or holds
  // a logit far above that maximum, and weigh() must then be called.
  KC_DEVICE bool try_weigh(int first_key, const Scores& s, Weights& weights) {
    if (__builtin_expect(!plain_keys_.covers(first_key, kKeys), 0)) return false;
    float added[2];
    exponentiate(s, scale_, max, weights, added);
    const bool fits = added[0] <= kLargestWeight && added[1] <= kLargestWeight;
    if (__builtin_expect(!__all_sync(kAllLanes, fits), 0)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // What was accumulated before this tile must be multiplied by `correction`.
  KC_DEVICE void weigh(const KernelParams& p, const HeadGroup& group, int first_row, int first_key,
                       Scores& s, Weights& weights, float (&correction)[2]) {
    const int lane = fresh_lane_index();
    const int row = first_row + lane / 4, key = first_key + 2 * (lane % 4);
    // A positive scale keeps the order of the products, and can wait for the exponent's FMA.
    float scale[2] = {scale_[0], scale_[1]};
    const bool ordered = scale[0] > 0.0f && scale[1] > 0.0f;
    if (__builtin_expect(!ordered || p.softcap != 0.0f || p.alibi_slopes.data, 0)) {
      to_logits(p, group, row, key, s);
      scale[0] = scale[1] = 1.0f;
    }
    mask(p, group, row, key, s);

    float top[4] = {s[0], s[1], s[2], s[3]}, base[2], added[2];
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], s[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised =
          max_over_lanes<4>(fmaxf(max[r], scale[r] * fmaxf(top[2 * r], top[2 * r + 1])));
      base[r] = finite_base(raised);
      correction[r] = exp2_fast(max[r] - base[r]);
      max[r] = raised;
    }
    exponentiate(s, scale, base, weights, added);
#pragma unroll
    for (int r = 0; r < 2; ++r) sum[r] = fmaf(sum[r], correction[r], added[r]);
  }

  // Either way, with `values` corrected.
  template <int kValues>
  KC_DEVICE void weigh_for(float (&values)[kValues], const KernelParams& p, const HeadGroup& group,
                           int first_row, int first_key, Scores& s, Weights& weights) {
    if (__builtin_expect(try_weigh(first_key, s, weights), 1)) return;
    float correction[2];
    weigh(p, group, first_row, first_key, s, weights, correction);
    scale_rows(values, correction);
  }

  KC_DEVICE void reduce_sums() {
    sum[0] = sum_over_lanes<4>(sum[0]);
    sum[1] = sum_over_lanes<4>(sum[1]);
  }

 private:
  static constexpr float kLargestWeight = 1 << 15;  // that FP16 holds

  KC_DEVICE static void exponentiate(const Scores& s, const float (&scale)[2],
                                     const float (&base)[2], Weights& weights, float (&added)[2]) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      float w[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = row_of_element(i);
        w[i] = exp2_fast(fmaf(s[8 * step + i], scale[r], -base[r]));
        added[r] = step == 0 && i == 2 * r ? w[i] : added[r] + w[i];
      }
      weights[step] = {pack<Weight>(w[0], w[1]), pack<Weight>(w[2], w[3]), pack<Weight>(w[4], w[5]),
                       pack<Weight>(w[6], w[7])};
    }
  }

  // `row` and `key` are those of this lane's first element.
  KC_DEVICE static void mask(const KernelParams& p, const HeadGroup& group, int row, int key,
                             Scores& s) {
    const KeyRange seen[2] = {group.visible(p, row, 1), group.visible(p, row + 8, 1)};
    if (__any_sync(kAllLanes, seen[0].end - key <= column_of_element(kCount - 1))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        s[i] = column_of_element(i) < seen[row_of_element(i)].end - key ? s[i] : -kInfinity;
      }
    }
    if (__builtin_expect(__any_sync(kAllLanes, seen[1].begin > key), 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        s[i] = column_of_element(i) < seen[row_of_element(i)].begin - key ? -kInfinity : s[i];
      }
    }
  }

  KC_DEVICE void to_logits(const KernelParams& p, const HeadGroup& group, int row, int key,
                           Scores& s) const {
    scale_rows(s, scale_);
    if (p.softcap != 0.0f) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) s[i] = soft_cap(p, s[i]);
    }
    if (!p.alibi_slopes.data) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float slope = alibi_slope(p, group, row + 8 * r);
      const float distance = group.sequence.position(group.query(p, row + 8 * r)) - key;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (row_of_element(i) == r) s[i] -= slope * fabsf(distance - column_of_element(i));
      }
    }
  }

  float scale_[2];
  KeyRange plain_keys_;  // seen by every row, with logits that are only scaled; may be inverted
};

}  // namespace kernelcut::cuda
