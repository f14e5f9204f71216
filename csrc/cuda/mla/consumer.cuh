// What the two consuming warpgroups have in common: each sums one half of V for all 64 rows.
#pragma once

#include "cuda/mla/partials.cuh"
#include "cuda/mla/shared_memory.cuh"
#include "cuda/mla/softmax.cuh"

namespace kernelcut::mla {

template <class Config>
class HalfOutput {
 public:
  using T = Widened<typename Config::KV>;

  KC_DEVICE void scale(const float (&factor)[2]) { scale_rows(sums_.values, factor); }

  // Adds a tile of V and gives it up. Each step starts as soon as weights_of(step) has returned.
  template <class Ring, class WeightsOf>
  KC_DEVICE void add_tile(const Ring& ring, typename Ring::At at, WeightsOf weights_of) {
    const Operand<typename Ring::Tile> v(uniform(ring.tile(at)));
    pin(sums_.values);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 weights[1] = {weights_of(step)};
      pin(weights);
      begin_products();
      Wgmma<T, kHalfDims, true>::run(sums_.values, weights[0], v.rows(step, 0), true);
    }
    commit_products();
    wait_products<0>();
    pin(sums_.values);
    ring.empty(at).arrive();
  }

  // `sum` is this lane's share. The half that starts at dim 0 also writes what is kept by row.
  KC_DEVICE void store(const Params& p, const Segment& segment, BlockScratch* scratch, int warp,
                       int first_dim, const float (&max)[2], const float (&sum)[2]) const {
    const int lane = fresh_lane_index();
    if (segment.first_row + kWarpRows * warp >= segment.group.rows(p)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own_row = kWarpRows * warp + lane / 4 + 8 * r, row = segment.first_row + own_row;
      const float total = sum_over_lanes<4>(sum[r]);
      O* out = segment.group.row_of<O>(p, p.out, row);
      const bool for_row = out && first_dim == 0 && lane % 4 == 0;
      if (segment.parts == 1) {
        const float factor = finish_row(p, segment.group, row, max[r], total, for_row);
        store_row(out ? out + first_dim : nullptr, r, factor, lane);
      } else if (out) {
        PartialRows& partial = segment.part ? scratch->continued : scratch->started;
        if (for_row) partial.max_and_sum[own_row] = {max[r], total};
        store_partial_row(&partial.values[own_row][first_dim], r, lane);
      }
    }
  }

 private:
  using O = typename Config::O;
  using Sums = Accumulator<kHalfDims, false>;

  KC_DEVICE void store_row(O* row, int r, float factor, int lane) const {
#pragma unroll
    for (int dim = 0; dim < kHalfDims; dim += 32) {
      uint32_t x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = sums_.pair(dim / 8 + i, r);
        x[i] = pack<O>(factor * two.x, factor * two.y);
      }
      const uint4 adjacent = ShuffleTranspose()({x[0], x[1], x[2], x[3]}, lane);
      if (row) *reinterpret_cast<uint4*>(row + dim + 8 * (lane % 4)) = adjacent;
    }
  }

  KC_DEVICE void store_partial_row(float* row, int r, int lane) const {
#pragma unroll
    for (int pair = 0; pair < Sums::kPairs; ++pair) {
      *reinterpret_cast<float2*>(row + Sums::pair_dim(pair, lane)) = sums_.pair(pair, r);
    }
  }

  Sums sums_;
};

// Calls visit(segment, tiles, at) for each segment that the producer announces.
template <class T, class Visit>
KC_DEVICE void for_each_segment(const Shared<T>& shared, Visit visit) {
  for (typename Shared<T>::Queries::At at;; at.advance()) {
    shared.queries.wait_full(at);
    const Segment& segment = shared.control.segments[at.parity];
    const int tiles = uniform(segment.tiles);
    if (tiles == 0) return;
    visit(segment, tiles, at);
  }
}

}  // namespace kernelcut::mla
