// Brings a warp its keys through a ring of its own, so that no warp waits for another's copies.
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
  bool whole_runs;    // and a warp's keys lie in one page

  LogitsParams(const IndexerParams& p, int group_rows)
      : IndexerParams(p),
        groups(p.rows, group_rows),
        by_page_size(p.k.page_size),
        aligned_keys((reinterpret_cast<uintptr_t>(p.k.data) | p.k.page_stride) % 16 == 0),
        whole_runs(aligned_keys && p.k.page_size % kWarpKeys == 0) {}
};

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
  KC_DEVICE KeyStream(const LogitsParams& p, int row, Interval keys, Ring& ring)
      : p_(p), pages_(p.pages_of(row)), ring_(ring), left_(keys) {
    look_up_page();
    if constexpr (Shape::kPaged) prefetch_table();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  KC_DEVICE KeyFragments<Shape::kHeadDim> take() const {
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
    return keys;
  }

  // Follows each take().
  KC_DEVICE void refill() {
    __syncwarp();
    fetch(stage_);
    stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0;
  }

 private:
  static constexpr int kPassKeys = 32 / Keys::kChunks;  // that the warp copies at once

  // Under load, a read from memory takes longer than a step. Each thread asks for 32 bytes.
  KC_DEVICE void prefetch_table() const {
    const int entry = p_.by_page_size.quotient(left_.start) + 8 * threadIdx.x;
    if (left_.size() > 0 && entry <= p_.by_page_size.quotient(left_.end - 1)) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(pages_ + entry));
    }
  }

  // That of key lane % 16, a step ahead of its use, to hide the table's latency.
  KC_DEVICE void look_up_page() {
    if constexpr (Shape::kPaged) {
      const int key = left_.start + lane_index() % kWarpKeys;
      slot_ = p_.by_page_size.remainder(key);
      if (left_.size() > 0)
        page_ = __ldg(pages_ + p_.by_page_size.quotient(min(key, left_.end - 1)));
    }
  }

  KC_DEVICE void fetch(int stage) {
    if (left_.size() > 0) copy_keys(stage);
    commit_copies();
    left_.start += Schedule<Shape::kWarps>::kStepKeys;
    look_up_page();
  }

  KC_DEVICE void copy_keys(int stage) const {
    const IndexerKeys& k = p_.k;
    const int lane = lane_index();
    const uint32_t tile = shared_address(ring_.keys[stage]);
    const char* scale;
    if constexpr (Shape::kPaged) {
      const E4M3* page = k.key(min(page_, uint32_t(k.pages - 1)), 0);
      copy_paged(tile, page + uint64_t{slot_} * Shape::kHeadDim);
      scale = reinterpret_cast<const char*>(page) + k.page_size * int64_t{Shape::kHeadDim} +
              slot_ * sizeof(float);
    } else {
      copy_chunks(tile, [&](int key) { return k.key(0, left_.start + key); });
      scale = k.scale(0, left_.start + lane);
    }
    if (lane < kWarpKeys) {
      copy_async<4>(shared_address(&ring_.scales[stage][lane]), scale, lane < left_.size());
    }
  }

  // Lane i names key i % 16.
  KC_DEVICE void copy_paged(uint32_t tile, const E4M3* own) const {
    const int lane = lane_index();
    if (__builtin_expect(p_.whole_runs, 1)) {
      return copy_chunks(tile, [&](int key) { return own + (key - lane % 16) * Shape::kHeadDim; });
    }
    if (p_.aligned_keys)
      return copy_chunks(tile, [&](int key) { return shuffle_pointer(own, key); });
#pragma unroll 1
    for (int key = 0; key < kWarpKeys; ++key) {
      const E4M3* source = shuffle_pointer(own, key) + 4 * lane;
      if (4 * lane >= Shape::kHeadDim) continue;
      copy_async<4>(tile + Keys::offset(key, lane / 4) + lane % 4 * 4, source, key < left_.size());
    }
  }

  template <class Find>
  KC_DEVICE void copy_chunks(uint32_t tile, Find start_of) const {
    const int lane = lane_index(), chunk = lane % Keys::kChunks;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kPassKeys) {
      const int key = first + lane / Keys::kChunks;
      // Ends in an XOR for the reason given in copy_16_rows.
      const uint32_t target = (tile + key * 128) ^ (chunk ^ key) % 8 * 16;
      const E4M3* source = start_of(key) + 16 * chunk;
      if constexpr (Shape::kPaged) {
        stream_async(target, source, key < left_.size());
      } else {
        copy_async<16>(target, source, key < left_.size());
      }
    }
  }

  const LogitsParams& p_;
  const int32_t* pages_;
  Ring& ring_;
  Interval left_;
  uint32_t page_ = 0, slot_ = 0;
  int stage_ = 0;
};

}  // namespace kernelcut::cuda::indexer
