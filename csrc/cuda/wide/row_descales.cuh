// The fp32 descales that rows hold, for a warp whose slice is one group of their dims.
//
// Each key's values have a descale of their own, which must go into its weight before that is
// rounded to FP16. So its logarithm is added to the score, and a second softmax, whose maximum
// follows those sums, gives the weights. The warp's own softmax only keeps the denominators.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/wide/ring.cuh"

namespace kernelcut::wide {

template <class Config, class Softmax>
class RowDescales {
  using Scores = typename Softmax::Scores;

 public:
  KC_DEVICE explicit RowDescales(const Softmax& fresh) : weighing_(fresh) {}

  // Descales the slice's part of the scores of the keys in a slot of the ring.
  KC_DEVICE void apply(Scores& s, uint32_t slot, int slice) {
    constexpr RowLayout kLayout = layout_of(kRowsOf<Config>);
    static_assert(kLayout.fp8_dims == kMainDims && kLayout.rope_dims == kRestDims);
    static_assert(kLayout.group_dims == kMainDims / Config::kSlices && !kLayout.descales_apart);
    constexpr int kStride = Ring<Config>::kDescaleBytes;
    const auto* own = static_cast<const float*>(__cvta_shared_to_generic(
        slot + Ring<Config>::kDescalesAt + 2 * (lane_index() % 4) * kStride));
#pragma unroll
    for (int i = 0; i < Softmax::kCount; ++i) {
      const float descale = own[column_of_element(i) * kStride / 4 + slice];
      s[i] *= descale;
      logarithms_[i] = __logf(descale);
    }
  }

  template <int kValues>
  KC_DEVICE void weigh_for(float (&values)[kValues], const Params& p, const HeadGroup& group,
                           int first_row, int first_key, Scores& s,
                           typename Softmax::Weights& weights, Softmax& denominators) {
    Scores descaled;
#pragma unroll
    for (int i = 0; i < Softmax::kCount; ++i) descaled[i] = s[i] + logarithms_[i];
    float unused[1] = {};
    denominators.weigh_for(unused, p, group, first_row, first_key, s, weights);
    weighing_.weigh_for(values, p, group, first_row, first_key, descaled, weights);
  }

  // Puts the weighted sums under the maximum of the denominators.
  template <int kValues>
  KC_DEVICE void rebase(float (&values)[kValues], const Softmax& denominators) const {
    const auto factor = [&](int r) {
      return exp2_fast(weighing_.max[r] - finite_base(denominators.max[r]));
    };
    scale_rows(values, {factor(0), factor(1)});
  }

 private:
  Softmax weighing_;
  Scores logarithms_;
};

}  // namespace kernelcut::wide
