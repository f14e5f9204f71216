// A warp's keys pass through a ring of its own, so that no warp waits for another's copies.
#pragma once

#include "cuda/common/params.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/indexer/schedule.cuh"

namespace kernelcut::cuda::indexer {

// IndexerParams with what the host works out for the logits.
struct LogitsParams : IndexerParams {
  RowGroups groups;
  Divisor by_page_size;
  bool aligned_keys;  // to 16 bytes; those of a small page may be aligned to only 4
  bool whole_runs;    // and a warp's keys lie in one page, of under 4 GB

  LogitsParams(const IndexerParams& p, int group_rows)
      : IndexerParams(p),
        groups(p.rows, group_rows),
        by_page_size(p.k.page_size),
        aligned_keys((reinterpret_cast<uintptr_t>(p.k.data) | p.k.page_stride) % 16 == 0),
        whole_runs(aligned_keys && p.k.page_size % kWarpKeys == 0 && p.k.page_size < 1 << 20) {}
};

// 16 keys as the left operand of an FP8 product, 32 dims at a time. A lane has parts of keys
// lane / 4 and lane / 4 + 8.
template <int kHeadDim>
struct KeyFragments {
  uint32_t words[kHeadDim / 32][4];
  float scales[2];
};

// A stream fills it: it starts a group of copies for each stage, and another after each take().
template <class Shape>
class KeyRing {
 public:
  static constexpr int kStages = Shape::kStages;
  using Keys = Tile<E4M3, kWarpKeys, Shape::kHeadDim>;

  struct alignas(128) Memory {
    char keys[kStages][Keys::kBytes];
    float scales[kStages][kWarpKeys];
  };

  KC_DEVICE KeyFragments<Shape::kHeadDim> take() const {
    const int lane = lane_index();
    KeyFragments<Shape::kHeadDim> keys;
    wait_copies<kStages - 1>();
    __syncwarp();
    const uint32_t tile = shared_address(memory_.keys[stage_]);
#pragma unroll
    for (int step = 0; step < Shape::kHeadDim / 32; ++step) {
      load_matrices(keys.words[step], tile + pair_offset<Keys>(lane % 16, lane / 16, step));
    }
    keys.scales[0] = memory_.scales[stage_][lane / 4];
    keys.scales[1] = memory_.scales[stage_][lane / 4 + 8];
    return keys;
  }

 protected:
  static constexpr int kStepKeys = Schedule<Shape::kWarps>::kStepKeys;
  static constexpr int kPassKeys = 32 / Keys::kChunks;  // that the warp copies at once

  KC_DEVICE explicit KeyRing(Memory& memory) : memory_(memory) {}

  KC_DEVICE uint32_t tile() const { return shared_address(memory_.keys[stage_]); }
  KC_DEVICE uint32_t scale(int key) const { return shared_address(&memory_.scales[stage_][key]); }

  // Where this lane's 16 bytes go in the pass that starts at key `first`. It ends in an XOR for the
  // reason given in copy_16_rows.
  KC_DEVICE uint32_t chunk_target(int first) const {
    const uint32_t lane = lane_index(), key = lane / Keys::kChunks, chunk = lane % Keys::kChunks;
    return ((tile() + key * 128) ^ (chunk ^ key ^ first) % 8 * 16) + first * 128;
  }

  KC_DEVICE void finish_stage() {
    commit_copies();
    stage_ = (stage_ + 1) % kStages;
  }

 private:
  Memory& memory_;
  uint32_t stage_ = 0;
};

}  // namespace kernelcut::cuda::indexer
