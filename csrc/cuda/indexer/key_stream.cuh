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
    if (Shape::kPaged && p_.whole_runs) later_pages_ = pages_of_runs(0);
    look_up_page();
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

  KC_DEVICE uint32_t page_of(int key) const {
    return left_.size() > 0 ? __ldg(pages_ + p_.by_page_size.quotient(min(key, left_.end - 1))) : 0;
  }

  // Gives lane i the page of the run `steps` + i steps on.
  KC_DEVICE uint32_t pages_of_runs(int steps) const {
    return page_of(left_.start + (steps + lane_index()) * Schedule<Shape::kWarps>::kStepKeys);
  }

  // Finds a whole run, or else key lane % 16. A read of the table returns only after the copies
  // before it, which would leave one stage in flight. So runs are looked up 32 at a time, far
  // ahead.
  KC_DEVICE void look_up_page() {
    if constexpr (Shape::kPaged) {
      if (__builtin_expect(p_.whole_runs, 1)) {
        if (runs_ % 32 == 0) next_pages_ = later_pages_, later_pages_ = pages_of_runs(32);
        page_ = __shfl_sync(kAllLanes, next_pages_, runs_++);
        slot_ = p_.by_page_size.remainder(left_.start);
      } else {
        const int key = left_.start + lane_index() % kWarpKeys;
        page_ = page_of(key), slot_ = p_.by_page_size.remainder(key);
      }
    }
  }

  KC_DEVICE void fetch(int stage) {
    if (left_.size() > 0) {
      Shape::kPaged&& __builtin_expect(p_.whole_runs, 1) ? copy_run(stage) : copy_keys(stage);
    }
    commit_copies();
    left_.start += Schedule<Shape::kWarps>::kStepKeys;
    look_up_page();
  }

  KC_DEVICE const E4M3* own_page() const {
    return p_.k.data + uint64_t{min(page_, uint32_t(p_.k.pages - 1))} * p_.k.page_stride;
  }

  // Also copies the keys past the end, which lie in the page and spoil no other's logit.
  KC_DEVICE void copy_run(int stage) const {
    const uint32_t lane = lane_index(), tile = shared_address(ring_.keys[stage]);
    const E4M3* const page = own_page();
    const E4M3* const source = page + (slot_ * Shape::kHeadDim + 16 * lane);
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kPassKeys) {
      stream_async(chunk_target(tile, first), source + first * Shape::kHeadDim, true);
    }
    if (lane < kWarpKeys / 4) {
      const uint32_t scales = p_.k.page_size * Shape::kHeadDim + slot_ * sizeof(float);
      copy_async<16>(shared_address(&ring_.scales[stage][4 * lane]), page + (scales + 16 * lane),
                     true);
    }
  }

  // Where this lane's 16 bytes go in the pass that starts at key `first`. It ends in an XOR for the
  // reason given in copy_16_rows.
  KC_DEVICE static uint32_t chunk_target(uint32_t tile, int first) {
    const uint32_t lane = lane_index(), key = lane / Keys::kChunks, chunk = lane % Keys::kChunks;
    return ((tile + key * 128) ^ (chunk ^ key ^ first) % 8 * 16) + first * 128;
  }

  KC_DEVICE void copy_keys(int stage) const {
    const IndexerKeys& k = p_.k;
    const int lane = lane_index();
    const uint32_t tile = shared_address(ring_.keys[stage]);
    const char* scale;
    if constexpr (Shape::kPaged) {
      const E4M3* page = own_page();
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
      const uint32_t target = chunk_target(tile, first);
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
  uint32_t next_pages_ = 0, later_pages_ = 0, runs_ = 0;
  uint32_t page_ = 0, slot_ = 0;
  int stage_ = 0;
};

}  // namespace kernelcut::cuda::indexer
