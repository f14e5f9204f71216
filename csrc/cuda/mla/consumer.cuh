// What the two consuming warpgroups have in common: each sums one half of V for all 64 rows.
#pragma once

#include "cuda/mla/segments.cuh"
#include "cuda/mla/shared_memory.cuh"
#include "cuda/mla/softmax.cuh"

namespace kernelcut::mla {

template <class Config>
class HalfOutput {
 public:
  using T = typename Config::KV;

  KC_DEVICE void scale(const float (&factor)[2]) { scale_rows(sums_.values, factor); }

  // Starts adding the steps from kFirst on of a tile of V.
  template <int kFirst, int kCount, class Tile>
  KC_DEVICE void start_steps(const Operand<Tile>& v, uint4 (&weights)[kCount]) {
    if constexpr (kFirst == 0) pin(sums_.values);
    pin(weights);
    begin_products();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Wgmma<T, kHalfDims, true>::run(sums_.values, weights[i], v.rows(kFirst + i, 0), true);
    }
  }

  KC_DEVICE void finish_tile(Barrier empty) {
    commit_products();
    wait_products<0>();
    pin(sums_.values);
    empty.arrive();
  }

  // `sum` is this lane's share. The half that starts at dim 0 also writes what is kept by row.
  KC_DEVICE void store(const Params& p, const Segment& segment, int warp, int first_dim,
                       const float (&max)[2], const float (&sum)[2]) {
    const int lane = fresh_lane_index(), rows = segment.group.rows(p) - segment.first_row;
    // A lane's two rows take turns in the same registers, which keeps the kernel's code short.
#pragma unroll 1
    for (int r = 0; r < 2 && kWarpRows * warp + 8 * r < rows; ++r) {
      const int own_row = kWarpRows * warp + 8 * r + lane / 4, row = segment.first_row + own_row;
      const float top = r ? max[1] : max[0], total = sum_over_lanes<4>(r ? sum[1] : sum[0]);
      const bool for_row = own_row < rows && first_dim == 0 && lane % 4 == 0;
      if (segment.target == Slots::kNone) {
        const float factor = finish_row(p, segment.group, row, top, total, for_row);
        store_row(segment.group.row_of<O>(p, p.out, row), first_dim, factor, lane);
      } else if (own_row < rows) {
        PartialRow<kLatentDims>& partial = segment.partial(p, row);
        if (for_row) partial.max_and_sum = {top, total};
        store_partial_row(partial.values + first_dim, lane);
      }
#pragma unroll
      for (int i = 0; i < kHalfDims / 2; ++i) sums_.values[i] = sums_.values[i | 2];
    }
  }

 private:
  using O = typename Config::O;
  using Sums = Accumulator<kHalfDims, FP16>;

  KC_DEVICE void store_row(O* row, int first_dim, float factor, int lane) const {
    O* own = row + first_dim + 8 * (lane % 4);
#pragma unroll
    for (int dim = 0; dim < kHalfDims; dim += 32) {
      uint32_t x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = sums_.pair(dim / 8 + i, 0);
        x[i] = pack<O>(factor * two.x, factor * two.y);
      }
      const uint4 adjacent = ShuffleTranspose()({x[0], x[1], x[2], x[3]}, lane);
      if (row) *reinterpret_cast<uint4*>(own + dim) = adjacent;
    }
  }

  KC_DEVICE void store_partial_row(float* row, int lane) const {
#pragma unroll
    for (int pair = 0; pair < Sums::kPairs; ++pair) {
      *reinterpret_cast<float2*>(row + Sums::pair_dim(pair, lane)) = sums_.pair(pair, 0);
    }
  }

  Sums sums_;
};

}  // namespace kernelcut::mla
