// An online softmax whose weights come 16 keys at a time.
//
// With two stages there is no other tile to keep the tensor cores busy. So the maximum is settled
// first, and the product with V starts while most of the exponents are still to be taken.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/mla/params.cuh"

namespace kernelcut::mla {

using Scores = float[kKeys / 2];  // laid out as in cuda/common/softmax.cuh

// A bit for each key of the tile from first_key on that lies in `keys`.
KC_DEVICE uint64_t key_bits(KeyRange keys, int first_key) {
  const auto below = [&](int key) {
    return key - first_key >= kKeys ? ~uint64_t{0} : (uint64_t{1} << max(0, key - first_key)) - 1;
  };
  return below(keys.end) & ~below(keys.begin);
}

// Gives -inf to the keys whose bit is clear, and leaves `scale` positive. One that is so already
// stays, or a row would round by whether its neighbours need a mask.
KC_DEVICE void to_masked_logits(Scores& s, float (&scale)[2], const uint64_t (&seen)[2]) {
  const int first_column = 2 * (fresh_lane_index() % 4);
  const uint64_t own[2] = {seen[0] >> first_column, seen[1] >> first_column};
  const float applied = scale[0] > 0.0f ? 1.0f : scale[0];
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) {
    s[i] = own[row_of_element(i)] >> column_of_element(i) & 1 ? applied * s[i] : -kInfinity;
  }
  if (!(scale[0] > 0.0f)) scale[0] = scale[1] = 1.0f;
}

template <class Weight>
class SteppedSoftmax {
 public:
  float max[2] = {-kInfinity, -kInfinity};  // may trail the true one; the same in a row's lanes
  float sum[2] = {0.0f, 0.0f};              // this lane's share

  // Calls correct(factors) if what was summed so far must shrink. `scale` is positive.
  template <class Correct>
  KC_DEVICE void settle_max(const Scores& s, const float (&scale)[2], Correct correct) {
    float tops[8];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) tops[i % 8] = i < 8 ? s[i] : fmaxf(tops[i % 8], s[i]);
    float top[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* own = tops + 2 * r;
      top[r] = scale[r] * fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5]));
    }
    const bool raise = top[0] - max[0] > kHeadroom || top[1] - max[1] > kHeadroom;
    if (__builtin_expect(!__any_sync(kAllLanes, raise), 1)) return;

    float factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = trailing_max(max[r], max_over_lanes<4>(top[r]));
      factor[r] = exp2_fast(max[r] - finite_base(raised));
      max[r] = raised, sum[r] *= factor[r];
    }
    correct(factor);
  }

  KC_DEVICE uint4 weigh(const Scores& s, const float (&scale)[2], int step) {
    float w[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int r = row_of_element(i);
      w[i] = exp2_fast(fmaf(s[8 * step + i], scale[r], -finite_base(max[r])));
      sum[r] += w[i];
    }
    return {pack<Weight>(w[0], w[1]), pack<Weight>(w[2], w[3]), pack<Weight>(w[4], w[5]),
            pack<Weight>(w[6], w[7])};
  }
};

}  // namespace kernelcut::mla
