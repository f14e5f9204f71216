// Online softmax over the accumulators of a tensor core.
//
// A warp holds 16 rows. Element 4j + 2r + c of a thread's array is row lane / 4 + 8r and column
// 8j + 2 (lane % 4) + c, under mma.sync and wgmma alike. Logits are kept in base 2.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/params.cuh"

namespace kernelcut::cuda {

KC_DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }
KC_DEVICE constexpr int column_of_element(int i) { return i / 4 * 8 + i % 2; }

// What to subtract from logits: rows that have seen nothing must not compute -inf minus -inf.
KC_DEVICE float finite_base(float max) { return max == -kInfinity ? 0.0f : max; }

// From a dot product to a logit.
struct Scoring {
  float scale;  // to base 2

  KC_DEVICE Scoring(const KernelParams& p, const HeadGroup& group)
      : scale(kLog2E * p.softmax_scale * p.q_descale.at(group.sequence.index, group.kv_head, 1.0f) *
              p.k_descale.at(group.sequence.index, group.kv_head, 1.0f)) {}

  // Then the scale keeps the order of the products, and can wait for the exponent's FMA.
  KC_DEVICE bool only_scales(const KernelParams& p) const {
    return scale > 0.0f && p.softcap == 0.0f && !p.alibi_slopes.data;
  }

  KC_DEVICE static float slope(const KernelParams& p, const HeadGroup& group, int row) {
    return kLog2E * p.alibi_slopes.at(group.sequence.index, group.head(p, row), 0.0f);
  }

  template <int kCount>
  KC_DEVICE void scale_and_cap(const KernelParams& p, float (&products)[kCount]) const {
    const float cap = kLog2E * p.softcap;
    const float factor = cap == 0.0f ? scale : __fdividef(2.0f * scale, p.softcap);
#pragma unroll
    for (int i = 0; i < kCount; ++i) products[i] *= factor;
    if (cap == 0.0f) return;
    // tanh from ex2: tanh.approx is good to 2^-11 only, which a cap of 50 magnifies.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      products[i] = fmaf(-2.0f * cap, reciprocal_fast(exp2_fast(products[i]) + 1.0f), cap);
    }
  }
};

class Softmax {
 public:
  float max[2] = {-kInfinity, -kInfinity};  // the same in a row's four lanes
  float sum[2] = {0.0f, 0.0f};              // this lane's share, until reduce_sums()

  KC_DEVICE Softmax(const KernelParams& p, const HeadGroup& group, int first_row)
      : scoring_(p, group),
        seen_by_all_{group.visible(p, first_row + 15, 1).begin,
                     group.visible(p, first_row, 1).end} {}

  // Turns the products with the keys from first_key on into weights. Returns whether what was
  // accumulated so far must be multiplied by `correction`, which is only then set.
  template <int kCount>
  KC_DEVICE bool weigh(const KernelParams& p, const HeadGroup& group, int first_row, int first_key,
                       float (&s)[kCount], float (&correction)[2]) {
    float scale = scoring_.scale;
    if (__builtin_expect(!scoring_.only_scales(p) || !seen_by_all_.covers(first_key, 2 * kCount),
                         0)) {
      const int lane = fresh_lane_index();
      const int row = first_row + lane / 4, key = first_key + 2 * (lane % 4);
      if (!scoring_.only_scales(p)) {
        to_logits(p, group, row, key, s);
        scale = 1.0f;
      }
      mask(p, group, row, first_key, key, s);
    }
    const bool raised = raise_max(s, scale, correction);
    const float base[2] = {finite_base(max[0]), finite_base(max[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = exp2_fast(fmaf(s[i], scale, -base[row_of_element(i)]));
      sum[row_of_element(i)] += s[i];
    }
    return raised;
  }

  KC_DEVICE void reduce_sums() {
    sum[0] = sum_over_lanes<4>(sum[0]);
    sum[1] = sum_over_lanes<4>(sum[1]);
  }

 private:
  // `max` may trail the true one by this much, so that most tiles rescale nothing. Weights then
  // reach 2^8, which FP16 holds.
  static constexpr float kSlack = 8.0f;

  template <int kCount>
  KC_DEVICE void mask(const KernelParams& p, const HeadGroup& group, int row, int first_key,
                      int key, float (&s)[kCount]) const {
    const KeyRange seen[2] = {group.visible(p, row, 1), group.visible(p, row + 8, 1)};
    if (first_key + 2 * kCount > seen_by_all_.end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        s[i] = column_of_element(i) < seen[row_of_element(i)].end - key ? s[i] : -kInfinity;
      }
    }
    if (first_key < seen_by_all_.begin) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        s[i] = column_of_element(i) < seen[row_of_element(i)].begin - key ? -kInfinity : s[i];
      }
    }
  }

  template <int kCount>
  KC_DEVICE void to_logits(const KernelParams& p, const HeadGroup& group, int row, int key,
                           float (&s)[kCount]) const {
    scoring_.scale_and_cap(p, s);
    if (!p.alibi_slopes.data) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float slope = Scoring::slope(p, group, row + 8 * r);
      const float distance = group.sequence.position(group.query(p, row + 8 * r)) - key;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (row_of_element(i) == r) s[i] -= slope * fabsf(distance - column_of_element(i));
      }
    }
  }

  template <int kCount>
  KC_DEVICE bool raise_max(const float (&s)[kCount], float scale, float (&correction)[2]) {
    float chains[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) chains[i % 4] = fmaxf(chains[i % 4], s[i]);
    float top[2] = {scale * fmaxf(chains[0], chains[1]), scale * fmaxf(chains[2], chains[3])};
    if (!__any_sync(kAllLanes, top[0] > max[0] + kSlack || top[1] > max[1] + kSlack)) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      top[r] = fmaxf(top[r], __shfl_xor_sync(kAllLanes, top[r], 1));
      top[r] = fmaxf(top[r], __shfl_xor_sync(kAllLanes, top[r], 2));
      // Each row decides for itself, so that its bits do not depend on its neighbours.
      const bool raise = top[r] > max[r] + kSlack;
      correction[r] = raise ? exp2_fast(max[r] - top[r]) : 1.0f;
      max[r] = raise ? top[r] : max[r];
      sum[r] *= correction[r];
    }
    return true;
  }

  Scoring scoring_;
  KeyRange seen_by_all_;  // may be inverted
};

template <int kCount>
KC_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor[row_of_element(i)];
}

// The weights of keys 16 * step and on, as the left operand of the product with V.
template <class T, int kCount>
KC_DEVICE uint4 pack_weights(const float (&s)[kCount], int step) {
  const float* w = s + 8 * step;
  return {pack<T>(w[0], w[1]), pack<T>(w[2], w[3]), pack<T>(w[4], w[5]), pack<T>(w[6], w[7])};
}

}  // namespace kernelcut::cuda
