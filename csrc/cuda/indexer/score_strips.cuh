// A row's valid scores, in strips that a warp loads at once.
#pragma once

#include "common/indexer_params.h"
#include "cuda/common/ptx.cuh"

namespace kernelcut::cuda::indexer {

// Strips are aligned in memory, so they may start before the row and end after it. There they read
// nothing, and hold -inf.
class ScoreStrips {
 public:
  static constexpr int kPerLane = 16, kSize = 32 * kPerLane;

  // One of `parts` runs of strips, which follow each other along the row.
  KC_DEVICE ScoreStrips(const float* first, int64_t stride, int count, int part, int parts)
      : first_(first), stride_(stride) {
    const int strips = (lead() + count + kSize - 1) / kSize;
    begin_ = strips * part / parts * kSize - lead();
    end_ = min(strips * (part + 1) / parts * kSize - lead(), count);
  }

  // The padding before the row.
  KC_DEVICE int lead() const { return reinterpret_cast<uintptr_t>(first_) / 4 % 4; }
  KC_DEVICE int begin() const { return begin_; }
  KC_DEVICE int end() const { return end_; }

  // ranks[i] is of score strip + 128 * (i / 4) + 4 * lane + i % 4.
  KC_DEVICE void load(uint32_t (&ranks)[kPerLane], int strip) const {
    const int own = strip + 4 * lane_index();
    float scores[kPerLane];
    if (stride_ == 1 && strip >= 0 && strip + kSize <= end_) {
#pragma unroll
      for (int i = 0; i < kPerLane; i += 4) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(first_ + own + 32 * i));
        scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int index = own + i / 4 * 128 + i % 4;
        scores[i] = Interval{0, end_}.holds(index) ? __ldg(first_ + index * stride_) : -kInfinity;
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
  int begin_, end_;
};

}  // namespace kernelcut::cuda::indexer
