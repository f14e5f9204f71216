// Brings a warp its keys through a ring of its own, so that no warp waits for another's copies.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/indexer/schedule.cuh"

namespace kernelcut::cuda::indexer {

// 16 keys as the left operand of an FP8 product, 32 dims at a time. A lane has parts of keys
// lane / 4 and lane / 4 + 8.
template <int kHeadDim>
struct KeyFragments {
  uint32_t words[kHeadDim / 32][4];
  float scales[2];
};

template <class Shape>
class KeyStream {
 public:
  static constexpr int kStages = Shape::kStages;
  using Keys = Tile<E4M3, kWarpKeys, Shape::kHeadDim>;

  struct alignas(128) Ring {
    char keys[kStages][Keys::kBytes];
    float scales[kStages][kWarpKeys];
  };

  // Starts a group of copies for each stage. `keys` begins at the warp's first key.
  KC_DEVICE KeyStream(const IndexerParams& p, int row, Interval keys, Ring& ring)
      : k_(p.k), pages_(p.pages_of(row)), ring_(ring), left_(keys) {
    look_up_page();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  KC_DEVICE KeyFragments<Shape::kHeadDim> next() {
    const int lane = lane_index();
    KeyFragments<Shape::kHeadDim> keys;
    wait_copies<kStages - 1>();
    __syncwarp();
    const uint32_t tile = shared_address(ring_.keys[stage_]);
#pragma unroll
    for (int step = 0; step < Shape::kHeadDim / 32; ++step) {
      load_matrices(keys.words[step], tile + pair_offset<Keys>(lane % 16, lane / 16, step));
    }
    keys.scales[0] = ring_.scales[stage_][lane / 4];
    keys.scales[1] = ring_.scales[stage_][lane / 4 + 8];
    __syncwarp();
    fetch(stage_);
    stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0;
    return keys;
  }

 private:
  // A step ahead of its use, to hide the table's latency.
  KC_DEVICE void look_up_page() {
    if constexpr (Shape::kPaged) {
      const uint32_t entry = uint32_t(left_.start) / k_.page_size;
      slot_ = left_.start - entry * k_.page_size;
      if (left_.size() > 0) page_ = pages_[entry];
    } else {
      slot_ = left_.start;
    }
  }

  KC_DEVICE void fetch(int stage) {
    if (left_.size() > 0) copy_keys(stage);
    commit_copies();
    left_.start += Schedule<Shape::kWarps>::kStepKeys;
    look_up_page();
  }

  KC_DEVICE void copy_keys(int stage) const {
    const int lane = lane_index(), chunk = lane % Keys::kChunks;
    const int page = Shape::kPaged ? min(page_, uint32_t(k_.pages - 1)) : 0;
    const uint32_t tile = shared_address(ring_.keys[stage]);
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += 32 / Keys::kChunks) {
      const int key = first + lane / Keys::kChunks;
      // Ends in an XOR for the reason given in copy_16_rows.
      const uint32_t target = (tile + key * 128) ^ (chunk ^ key) % 8 * 16;
      const E4M3* source = k_.key(page, slot_ + key) + 16 * chunk;
      if constexpr (Shape::kPaged) {
        stream_async(target, source, key < left_.size());
      } else {
        copy_async<16>(target, source, key < left_.size());
      }
    }
    if (lane < kWarpKeys) {
      copy_async<4>(shared_address(&ring_.scales[stage][lane]), k_.scale(page, slot_ + lane),
                    lane < left_.size());
    }
  }

  const IndexerKeys& k_;
  const int32_t* pages_;
  Ring& ring_;
  Interval left_;
  uint32_t page_ = 0;
  int slot_, stage_ = 0;
};

}  // namespace kernelcut::cuda::indexer
