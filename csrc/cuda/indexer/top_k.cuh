// Exact top-k by radix selection. A block finds the k-th rank of its row, a digit in each pass,
// and a last pass writes the indices in order.
#pragma once

#include "common/indexer_params.h"
#include "cuda/indexer/block_sum.cuh"
#include "cuda/runtime.h"

namespace kernelcut::cuda::indexer {

// A row's valid scores, in strips that a warp loads at once. Strips are aligned in memory, so they
// may start before the row and end after it. There they read nothing, and hold -inf.
class ScoreStrips {
 public:
  static constexpr int kPerLane = 16, kSize = 32 * kPerLane;

  KC_DEVICE ScoreStrips(const float* first, int64_t stride, int count)
      : first_(first), stride_(stride), count_(count) {}

  KC_DEVICE int begin() const { return -int(reinterpret_cast<uintptr_t>(first_) / 4 % 4); }
  KC_DEVICE int end() const { return count_; }

  // ranks[i] is of score strip + 128 * (i / 4) + 4 * lane + i % 4.
  KC_DEVICE void load(uint32_t (&ranks)[kPerLane], int strip) const {
    const int own = strip + 4 * lane_index();
    float scores[kPerLane];
    if (stride_ == 1 && strip >= 0 && strip + kSize <= count_) {
#pragma unroll
      for (int i = 0; i < kPerLane; i += 4) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(first_ + own + 32 * i));
        scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int index = own + i / 4 * 128 + i % 4;
        scores[i] = Interval{0, count_}.holds(index) ? __ldg(first_ + index * stride_) : -kInfinity;
      }
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) ranks[i] = score_rank(scores[i]);
  }

  // Takes two 16-bit masks in the order of load(), and gives those of scores strip + 16 * lane on.
  KC_DEVICE static uint32_t in_row_order(uint32_t masks) {
    const int lane = lane_index();
    uint32_t ordered = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t theirs = __shfl_sync(kAllLanes, masks, lane % 8 * 4 + i);
      ordered |= ((theirs >> (lane / 8 * 4)) & 0x000f000fu) << (4 * i);
    }
    return ordered;
  }

 private:
  const float* first_;
  int64_t stride_;
  int count_;
};

// Lives in shared memory. The row must be longer than k, so that its padding is never needed.
class RadixSelector {
 public:
  static constexpr int kWarps = 32, kThreads = 32 * kWarps;

  // The top k are the scores above `rank`, and the first `ties` of those that have it.
  struct Cut {
    uint32_t rank;
    int ties;
  };

  KC_DEVICE Cut find_cut(const ScoreStrips& row, int k) {
    int* const own_bins = bins_ + kBins - kBinsPerThread * (threadIdx.x + 1);
    Cut cut = {0, k};
    uint32_t known_bits = 0;
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
#pragma unroll
      for (int i = 0; i < kBinsPerThread; ++i) own_bins[i] = 0;
      __syncthreads();
      count_digits(row, known_bits, cut.rank, shift);
      __syncthreads();
      const Bin bin = find_bin(own_bins, cut.ties);
      cut = {cut.rank | bin.digit << shift, bin.wanted};
      // Distinct scores nearly always end here, at the second digit.
      if (bin.wanted == bin.count || shift == 0) return cut;
      known_bits = ~0u << shift;
    }
  }

  KC_DEVICE void write_indices(const ScoreStrips& row, Cut cut, int32_t* indices, int k) {
    int above_so_far = 0, ties_so_far = 0;
    for (int first = row.begin(); first < row.end(); first += kWarps * ScoreStrips::kSize) {
      const int strip = first + threadIdx.x / 32 * ScoreStrips::kSize;
      const int own = strip + ScoreStrips::kPerLane * lane_index();
      const uint32_t masks = strip < row.end() ? compare(row, strip, cut.rank) : 0;
      // Padding before the row must not win a tie with a real -inf.
      const uint32_t above = masks & 0xffff, tied = (masks >> 16) & (~0u << max(-own, 0));

      const auto counts = sum_(__popc(above) | __popc(tied) << 16);
      int ties_left = cut.ties - ties_so_far - (counts.before >> 16);
      int at = above_so_far + (counts.before & 0xffff) + cut.ties - max(ties_left, 0);
      for (uint32_t left = ties_left > 0 ? above | tied : above; left && at < k; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        if (above >> bit & 1 || ties_left-- > 0) indices[at++] = own + bit;
      }
      above_so_far += counts.total & 0xffff, ties_so_far += counts.total >> 16;
    }
  }

 private:
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits;
  static constexpr int kBinsPerThread = kBins / kThreads;

  struct Bin {
    uint32_t digit;
    int count, wanted;
  };

  KC_DEVICE void count_digits(const ScoreStrips& row, uint32_t known_bits, uint32_t prefix,
                              int shift) {
    for (int strip = row.begin() + threadIdx.x / 32 * ScoreStrips::kSize; strip < row.end();
         strip += kWarps * ScoreStrips::kSize) {
      uint32_t ranks[ScoreStrips::kPerLane];
      row.load(ranks, strip);
#pragma unroll
      for (const uint32_t rank : ranks) {
        if ((rank & known_bits) == prefix) atomicAdd(&bins_[(rank >> shift) % kBins], 1);
      }
    }
  }

  // The bin that holds the wanted-th greatest of the counted scores.
  KC_DEVICE Bin find_bin(const int* own_bins, int wanted) {
    int counts[kBinsPerThread], own = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) own += counts[i] = own_bins[i];
    wanted -= sum_(own).before;
#pragma unroll
    for (int i = kBinsPerThread - 1; i >= 0; wanted -= counts[i--]) {
      if (0 < wanted && wanted <= counts[i]) {
        found_ = {uint32_t(own_bins + i - bins_), counts[i], wanted};
      }
    }
    __syncthreads();
    return found_;
  }

  // Which of a lane's scores are above `rank` (the low 16 bits), and which have it (the high 16).
  KC_DEVICE static uint32_t compare(const ScoreStrips& row, int strip, uint32_t rank) {
    uint32_t ranks[ScoreStrips::kPerLane], masks = 0;
    row.load(ranks, strip);
#pragma unroll
    for (int i = 0; i < ScoreStrips::kPerLane; ++i) {
      if (ranks[i] > rank) masks |= 1u << i;
      if (ranks[i] == rank) masks |= 0x10000u << i;
    }
    return ScoreStrips::in_row_order(masks);
  }

  alignas(16) int bins_[kBins];
  BlockSum<int, kWarps> sum_;
  Bin found_;
};

// `Config` only keeps apart the copies of units that were compiled for different archs.
template <class Config>
__global__ void __launch_bounds__(RadixSelector::kThreads, 1)
    top_k_kernel(const __grid_constant__ IndexerParams p) {
  __shared__ RadixSelector selector;
  const int row = p.rows.served.start + blockIdx.x;
  const Interval range = p.rows.range(row);
  int32_t* const indices = p.indices + row * p.index_stride;
  if (range.size() <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += blockDim.x) indices[i] = i < range.size() ? i : -1;
    return;
  }
  const int64_t stride = p.logits.column_stride;
  const ScoreStrips scores(p.logits_of(row, range.start) + range.start * stride, stride,
                           range.size());
  selector.write_indices(scores, selector.find_cut(scores, p.top_k), indices, p.top_k);
}

template <class Config>
void select_top_k(const IndexerParams& p, LaunchContext& context) {
  static Kernel kernel(top_k_kernel<Config>, RadixSelector::kThreads, 0);
  kernel.launch(context, p.rows.served.size(), Start::kInOrder, p);
}

}  // namespace kernelcut::cuda::indexer
