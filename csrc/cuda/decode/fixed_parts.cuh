// Splits keys under num_splits=1, where a sequence's bits must not depend on its batch.
//
// A sequence is cut into parts by its own length alone, and they are merged one by one in order.
// The batch decides only who does that. A sequence that is long for its batch is spread over many
// warps, and the combine kernel merges its parts. Any other stays with one warp, which merges each
// part as it ends, with the same arithmetic.
#pragma once

#include "cuda/common/partials.cuh"

namespace kernelcut::cuda {

inline constexpr int kMostFixedParts = 48, kMinFixedPartKeys = 512;

// A sequence is spread if it holds over this many warps' shares of the batch. A quarter of the
// warps can keep the memory busy, and this bounds the partial results.
inline constexpr int kSpreadShares = 4;

template <int kKeys>
KC_DEVICE int fixed_part_count(int tiles) {
  return clamp_to(tiles / (kMinFixedPartKeys / kKeys), 1, kMostFixedParts);
}

// How many Partials the spread sequences of a call may leave.
inline int64_t most_fixed_partials(const AttentionParams& p, int warps) {
  if (key_capacity(p) < 3 * kMinFixedPartKeys / 2) return 0;
  const int64_t queries = p.max_queries < p.total_q ? p.max_queries : p.total_q;
  const int64_t row_warps = (queries * p.group() + 15) / 16 * p.kv_heads * p.batch;
  return kMostFixedParts * (row_warps < warps / kSpreadShares ? row_warps : warps / kSpreadShares);
}

// A warp merges the `part` that it has just stored into those before it, and finishes its rows
// after the last.
template <class Config, int kDims>
KC_DEVICE void fold_part(const KernelParams& p, const HeadGroup& group, int first_row,
                         const Partial<kDims>& part, Partial<kDims>& so_far, bool first,
                         bool last) {
  using State = SoftmaxState<kDims>;
  const int lane = fresh_lane_index();
#pragma unroll 1
  for (int row = 0; row < min(16, group.rows(p) - first_row); ++row) {
    __syncwarp();
    auto* const out = group.row_of<typename Config::O>(p, p.out, first_row + row);
    State state;
#pragma unroll 1
    for (int dim = 4 * lane; dim < kDims; dim += 128) {
      state = first ? State{} : State::of(so_far, row, dim);
      state.merge(State::of(part, row, dim));
      *reinterpret_cast<float4*>(&so_far.values[row][dim]) = state.values[0];
      if (last) state.finish(p, group, first_row + row, dim, out);
    }
    __syncwarp();
    if (lane == 0) so_far.max_and_sum[row] = {state.max, state.sum};
  }
}

}  // namespace kernelcut::cuda
