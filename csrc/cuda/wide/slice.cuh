// A warp's share of a wide head, as the products and the output of other kernels see it.
#pragma once

#include "cuda/common/repair.cuh"
#include "cuda/wide/params.cuh"

namespace kernelcut::wide {

// Runs of kWarps warps take the slices in turn.
template <class Config, int kWarps = 1>
struct Slice : Config {
  static constexpr int kHeadDimQK = kMainDims / Config::kSlices, kHeadDimV = kHeadDimQK;
};

template <class Config>
struct RestOfHead : Config {
  using KV = RestElement<Config>;
  static constexpr int kHeadDimQK = kRestDims;
};

}  // namespace kernelcut::wide

namespace kernelcut::cuda {

template <class Config, int kWarps>
struct HeadPart<wide::Slice<Config, kWarps>> {
  static constexpr bool kHidesKeys = !Config::kSparse;

  KC_DEVICE static int first_dim() {
    return threadIdx.x / (32 * kWarps) % Config::kSlices * wide::Slice<Config>::kHeadDimV;
  }

  KC_DEVICE static auto row_product(const KernelParams& base, const HeadGroup& group, int row,
                                    int lane) {
    return [&p = static_cast<const wide::Params&>(base), &group, row, lane](KeyPlace place) {
      const auto term = [&](const TensorView& q, const TensorView& k, int dims,
                            const HeadScalars& key_descale) {
        return p.template term_scale<Config>(group, row, key_descale) *
               lane_dot(group.row_of<const typename Config::Q, Config>(p, q, row),
                        group.key_row<typename Config::KV>(k, place), dims, lane);
      };
      const ScoreTerms& t = p.terms;
      return term(t.q_main, t.k_main, t.main_dims, t.main_descale) +
             term(t.q_rest, t.k_rest, t.rest_dims, t.rest_descale);
    };
  }
};

}  // namespace kernelcut::cuda
