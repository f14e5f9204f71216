// Gives each block of the logits kernel an equal share of the keys that the rows really see.
#pragma once

#include "common/indexer_params.h"
#include "cuda/indexer/block_sum.cuh"

namespace kernelcut::cuda::indexer {

// Keys go to a warp in runs of this many, which start at its multiples.
inline constexpr int kWarpKeys = 16;

// Lives in shared memory. The groups of rows lie end to end, each as long as its steps and its
// setup. Every block adds them up for itself, which is quicker than a launch that does it once.
template <int kWarps>
class Schedule {
 public:
  static constexpr int kStepKeys = kWarps * kWarpKeys;

  // Every thread calls visit(rows, keys) for each piece of the block's share.
  template <class Visit>
  KC_DEVICE void for_each_piece(const IndexerParams& p, const RowGroups& groups, Visit visit) {
    const int per_thread = (groups.count() + 32 * kWarps - 1) / (32 * kWarps);
    const int first_own = threadIdx.x * per_thread;
    const Interval own = Interval{first_own, first_own + per_thread}.within({0, groups.count()});
    int64_t own_length = 0;
    for (int group = own.start; group < own.end; ++group) {
      own_length += length(keys_of(p, groups[group]));
    }
    const auto sums = sum_(own_length);
    const int64_t begin = share_start(sums.total, blockIdx.x);
    const int64_t end = share_start(sums.total, blockIdx.x + 1);
    if (sums.before <= begin && begin < sums.before + own_length) start_ = {own.start, sums.before};
    __syncthreads();

    for (Position at = start_; at.offset < end && at.group < groups.count(); ++at.group) {
      const Interval rows = groups[at.group], keys = keys_of(p, rows);
      const auto key_at = [&](int64_t offset) {
        const int64_t step = max(offset - at.offset - kSetupSteps, int64_t{0});
        return uniform(min(keys.start + step * kStepKeys, int64_t{keys.end}));
      };
      const Interval piece = {key_at(begin), key_at(end)};
      if (piece.size()) visit(rows, piece);
      at.offset += length(keys);
    }
  }

 private:
  static constexpr int kSetupSteps = 2;

  struct Position {
    int group;
    int64_t offset;
  };

  // A 64-bit division is a long piece of code, which would start cold.
  KC_DEVICE static int64_t share_start(int64_t total, uint32_t block) {
    const uint32_t fraction = block * (~0u / gridDim.x);
    return block == gridDim.x ? total : __umul64hi(total, uint64_t{fraction} << 32);
  }

  KC_DEVICE static Interval keys_of(const IndexerParams& p, Interval rows) {
    const Interval keys = p.scored(rows);
    return {keys.start / kWarpKeys * kWarpKeys, keys.end};
  }

  KC_DEVICE static int length(Interval keys) {
    return kSetupSteps + (keys.size() + kStepKeys - 1) / kStepKeys;
  }

  BlockSum<int64_t, kWarps> sum_;
  Position start_;
};

}  // namespace kernelcut::cuda::indexer
