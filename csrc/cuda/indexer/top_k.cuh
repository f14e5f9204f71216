// Exact top-k by radix selection. A team of blocks, each with a part of the row, finds the k-th
// rank a digit in each pass, and a last pass writes the indices in order.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/indexer/block_sum.cuh"
#include "cuda/indexer/score_strips.cuh"
#include "cuda/indexer/team.cuh"

namespace kernelcut::cuda::indexer {

// Lives in shared memory. The row must be longer than k, so that its padding is never needed.
template <class Team, int kWarps>
class RadixSelector {
 public:
  static constexpr int kThreads = 32 * kWarps;

  // The top k are the scores above `rank`, and the first `wanted` of the `tied` that have it. Only
  // the digits found so far count.
  struct Cut {
    uint32_t rank;
    int wanted, tied;
    int above_before, tied_before;  // in the parts before this block's
  };

  KC_DEVICE Cut find_cut(Team team, const ScoreStrips& part, int k) {
    Cut cut = {0, k};
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      count_digits(part, cut.rank, shift);
      team.publish();
      if (warp_index() == 0) {
        const int group = narrow(team, group_counts_, cut);
        cut.rank |= uint32_t(group * kWays + narrow(team, bins_ + group * kWays, cut)) << shift;
        if (lane_index() == 0) found_ = cut;
      }
      team.finish_reading();
      cut = found_;
      // Distinct scores nearly always end here, at the second digit.
      if (cut.wanted == cut.tied || shift == 0) return cut;
    }
  }

  KC_DEVICE void write_indices(const ScoreStrips& part, Cut cut, int32_t* indices, int k) {
    // Padding before the row must not win a tie with a real -inf, in its own part or a later one.
    if (cut.rank == score_rank(-kInfinity) && part.begin() > 0) cut.tied_before -= part.lead();
    for (int first = part.begin(); first < part.end(); first += kWarps * ScoreStrips::kSize) {
      const int strip = first + threadIdx.x / 32 * ScoreStrips::kSize;
      const int own = strip + ScoreStrips::kPerLane * lane_index();
      const uint32_t masks = strip < part.end() ? compare(part, strip, cut.rank) : 0;
      const uint32_t above = masks & 0xffff, tied = (masks >> 16) & (~0u << max(-own, 0));

      const auto counts = sum_(__popc(above) | __popc(tied) << 16);
      int ties_left = cut.wanted - cut.tied_before - (counts.before >> 16);
      int at = cut.above_before + (counts.before & 0xffff) + cut.wanted - max(ties_left, 0);
      for (uint32_t left = ties_left > 0 ? above | tied : above; left && at < k; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        if (above >> bit & 1 || ties_left-- > 0) indices[at++] = own + bit;
      }
      cut.above_before += counts.total & 0xffff, cut.tied_before += counts.total >> 16;
    }
  }

 private:
  // A digit is found as a group of bins and then a bin, so that a block reads few of the others'.
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kWays = 64;
  static_assert(kBins == kWays * kWays && kBins % (4 * kThreads) == 0);

  KC_DEVICE void count_digits(const ScoreStrips& part, uint32_t prefix, int shift) {
    const uint32_t digits = shift ? kBins : 1 << 32 % kDigitBits;  // the last digit is shorter
    int4* const fours = reinterpret_cast<int4*>(bins_);
#pragma unroll
    for (int i = 0; i < kBins / 4; i += kThreads) fours[i + threadIdx.x] = {};
    __syncthreads();
    for (int strip = part.begin() + threadIdx.x / 32 * ScoreStrips::kSize; strip < part.end();
         strip += kWarps * ScoreStrips::kSize) {
      uint32_t ranks[ScoreStrips::kPerLane];
      part.load(ranks, strip);
      if (shift == 32 - kDigitBits) {
#pragma unroll
        for (const uint32_t rank : ranks) atomicAdd(&bins_[rank >> (32 - kDigitBits)], 1);
        continue;
      }
      // Few scores still count, and a branch for each would cost more than a bin for the others.
#pragma unroll
      for (const uint32_t rank : ranks) {
        const uint32_t digit = (rank ^ prefix) >> shift;
        atomicAdd(&bins_[digit < digits ? digit : kBins], 1);
      }
    }
    __syncthreads();
    // A warp has the bins of two groups at a time.
#pragma unroll
    for (int i = 0; i < kBins / 4; i += kThreads) {
      const int4 four = fours[i + threadIdx.x];
      const int own = four.x + four.y + four.z + four.w;
      const int both = warp_sum(own), lower = warp_sum(lane_index() < 16 ? own : 0);
      if (lane_index() == 0) {
        reinterpret_cast<int2*>(group_counts_)[(i + threadIdx.x) / 32] = {lower, both - lower};
      }
    }
  }

  // A warp finds which of the team's kWays counts has the last wanted score, and moves the cut
  // there.
  KC_DEVICE static int narrow(Team team, const int* counts, Cut& cut) {
    const int2* const own = reinterpret_cast<const int2*>(counts) + 31 - lane_index();
    int2 members[Team::kMostBlocks] = {}, all = {}, before = {};
#pragma unroll
    for (int i = 0; i < Team::kMostBlocks; ++i) {
      if (i < team.size) members[i] = team.read(own, i);
    }
#pragma unroll
    for (int i = 0; i < Team::kMostBlocks; ++i) {
      if (i == team.member) before = all;
      all.x += members[i].x, all.y += members[i].y;
    }
    // Scores descend from y to x, and from lane to lane.
    const int through_x = inclusive_sum(all.x + all.y);
    const bool x_is_above = through_x < cut.wanted, y_is_above = through_x - all.x < cut.wanted;
    const auto above = [&](int2 two) { return warp_sum(x_is_above * two.x + y_is_above * two.y); };
    const int passed = above({1, 1});
    const auto tied = [&](int2 two) {
      return __shfl_sync(kAllLanes, passed % 2 ? two.x : two.y, passed / 2);
    };
    cut.wanted -= above(all), cut.tied = tied(all);
    cut.above_before += above(before), cut.tied_before = tied(before);
    return kWays - 1 - passed;
  }

  KC_DEVICE static int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

  // Which of a lane's scores are above `rank` (the low 16 bits), and which have it (the high 16).
  KC_DEVICE static uint32_t compare(const ScoreStrips& part, int strip, uint32_t rank) {
    uint32_t ranks[ScoreStrips::kPerLane], masks = 0;
    part.load(ranks, strip);
#pragma unroll
    for (int i = 0; i < ScoreStrips::kPerLane; ++i) {
      if (ranks[i] > rank) masks |= 1u << i;
      if (ranks[i] == rank) masks |= 0x10000u << i;
    }
    return ScoreStrips::in_row_order(masks);
  }

  alignas(16) int bins_[kBins + 1];
  alignas(8) int group_counts_[kWays];
  BlockSum<int, kWarps> sum_;
  Cut found_;
};

// Up to here, a team's barriers cost more than its blocks save.
inline constexpr int kLongestUnsharedRow = 16384;

// `Config` only keeps apart the copies of units that were compiled for different archs.
template <class Config, class Team, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 32 / kWarps)
    top_k_kernel(const __grid_constant__ IndexerParams p) {
  __shared__ RadixSelector<Team, kWarps> selector;
  wait_previous_kernel();
  release_next_kernel();
  auto team = Team::launched();
  const int row = p.rows.served.start + blockIdx.x / team.size;
  const Interval range = p.rows.range(row);
  if (range.size() <= max(p.top_k, kLongestUnsharedRow)) {
    if (team.member > 0) return;
    team.size = 1;
  }
  int32_t* const indices = p.indices + row * p.index_stride;
  if (range.size() <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += blockDim.x) indices[i] = i < range.size() ? i : -1;
    return;
  }
  const int64_t stride = p.logits.column_stride;
  const ScoreStrips part(p.logits_of(row, range.start) + range.start * stride, stride, range.size(),
                         team.member, team.size);
  selector.write_indices(part, selector.find_cut(team, part, p.top_k), indices, p.top_k);
}

// Takes the largest teams with which all rows run at once. If not even single blocks do, those are
// halved, so that one's barriers and loads overlap with another's work.
template <class Config, int kBlocks = Config::kTopKBlocks, int kWarps = 32>
void select_top_k(const IndexerParams& p, LaunchContext& context) {
  using Blocks = Team<kBlocks == 1 ? 1 : Config::kTopKBlocks>;
  static Kernel kernel(top_k_kernel<Config, Blocks, kWarps>, 32 * kWarps, 0, kBlocks);
  const int64_t blocks = int64_t{p.rows.served.size()} * kBlocks;
  if constexpr (kBlocks > 1) {
    if (p.rows.longest <= kLongestUnsharedRow || blocks > kernel.resident_blocks(context)) {
      return select_top_k<Config, kBlocks / 2>(p, context);
    }
  } else if constexpr (kWarps == 32) {
    if (blocks > kernel.resident_blocks(context)) return select_top_k<Config, 1, 16>(p, context);
  }
  kernel.launch(context, blocks, Start::kEarly, p);
}

}  // namespace kernelcut::cuda::indexer
