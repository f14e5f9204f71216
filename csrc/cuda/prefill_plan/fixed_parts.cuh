// Splits keys under num_splits=1, where a token's bits must not depend on its step or its batch.
//
// Keys are cut at fixed positions, and the parts are merged one by one in order. The batch decides
// only who does that. A sequence that is long for its batch is spread over many blocks, and the
// combine kernel merges its parts. Any other item stays with one block, which merges each part as
// it ends, with the same arithmetic.
#pragma once

#include "cuda/common/partials.cuh"

namespace kernelcut::cuda {

// A kernel that does not specialise this keeps its keys whole.
template <class Shape>
inline constexpr bool kFixesParts = false;

template <class Shape>
KC_INLINE bool has_fixed_parts(const AttentionParams& p) {
  return kFixesParts<Shape> && p.num_splits == 1;
}

// The first 16 parts are of one size, which then doubles with every 8 more.
template <int kKeys>
struct FixedParts {
  static constexpr int kLeastKeys = 4096 / kKeys * kKeys;

  KC_DEVICE static int of_key(int key) {
    const int unit = key / kLeastKeys, doublings = max(0, 28 - __clz(unit));
    return 8 * doublings + (unit >> doublings);
  }

  KC_DEVICE static int first_key(int part) {
    const int doublings = max(0, part / 8 - 1);
    return ((part - 8 * doublings) << doublings) * kLeastKeys;
  }

  // Those that some keys lie in.
  KC_DEVICE static KeyRange holding(KeyRange keys) {
    return {of_key(keys.begin), of_key(max(keys.begin, keys.end - 1)) + 1};
  }
};

// A warp merges the `part` that it has just stored into those before it, or with them into the
// output if it is the last.
template <class Config, int kDims>
KC_DEVICE void fold_part(const KernelParams& p, const HeadGroup& group, int first_row,
                         const Partial<kDims>& part, Partial<kDims>& so_far, bool last) {
  // Four lanes take a row, with few rounds of loads.
  constexpr int kWidth = kDims / 16 % 4 ? 3 : 4;
  using State = SoftmaxState<kDims, kWidth>;
  const int lane = fresh_lane_index(), rows = min(16, group.rows(p) - first_row);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < rows; first += 8) {
    const int row = first + lane / 4;
    State state;
#pragma unroll 1
    for (int dim = lane % 4 * 4; dim < State::kDimStep && row < rows; dim += 16) {
      state = State::of(so_far.rows[row], dim);
      state.merge(State::of(part.rows[row], dim));
      if (last) {
        state.finish(p, group, first_row + row, dim,
                     group.row_of<typename Config::O>(p, p.out, first_row + row));
      } else {
        state.store_values(so_far.rows[row], dim);
      }
    }
    __syncwarp();
    if (row < rows && lane % 4 == 0) so_far.rows[row].max_and_sum = {state.max, state.sum};
  }
  __syncwarp();
}

}  // namespace kernelcut::cuda
