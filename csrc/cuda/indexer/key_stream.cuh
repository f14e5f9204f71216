// The two ways in which a warp fills its ring. In both, `keys` begins at the warp's first key.
#pragma once

#include "cuda/indexer/key_ring.cuh"

namespace kernelcut::cuda::indexer {

// A key past the end stands for the last one.
KC_DEVICE uint32_t table_entry(const LogitsParams& p, const int32_t* pages, Interval keys,
                               int key) {
  return keys.size() > 0 ? __ldg(pages + p.by_page_size.quotient(min(key, keys.end - 1))) : 0;
}

KC_DEVICE const E4M3* page_start(const IndexerKeys& k, uint32_t entry) {
  return k.data + uint64_t{min(entry, uint32_t(k.pages - 1))} * k.page_stride;
}

// For contiguous keys, and pages of any size.
template <class Shape>
class KeyStream : public KeyRing<Shape> {
 public:
  KC_DEVICE KeyStream(const LogitsParams& p, int row, Interval keys,
                      typename KeyRing<Shape>::Memory& memory)
      : Ring(memory), p_(p), pages_(p.pages_of(row)), left_(keys) {
    look_up_page();
#pragma unroll 1
    for (int stage = 0; stage < Ring::kStages; ++stage) refill();
  }

  KC_DEVICE void refill() {
    __syncwarp();
    if (left_.size() > 0) copy_keys();
    this->finish_stage();
    left_.start += Ring::kStepKeys;
    look_up_page();
  }

 private:
  using Ring = KeyRing<Shape>;
  using Keys = typename Ring::Keys;

  KC_DEVICE int own_key() const { return left_.start + lane_index() % kWarpKeys; }

  // A step ahead of its use, to hide the table's latency.
  KC_DEVICE void look_up_page() {
    if constexpr (Shape::kPaged) entry_ = table_entry(p_, pages_, left_, own_key());
  }

  KC_DEVICE void copy_keys() const {
    const IndexerKeys& k = p_.k;
    const int lane = lane_index();
    const void* scale;
    if constexpr (Shape::kPaged) {
      const E4M3* page = page_start(k, entry_);
      const int64_t slot = p_.by_page_size.remainder(own_key());
      copy_paged(page + slot * Shape::kHeadDim);
      scale = page + k.page_size * int64_t{Shape::kHeadDim} + slot * sizeof(float);
    } else {
      copy_chunks([&](int key) { return k.key(0, left_.start + key); });
      scale = k.scale(0, left_.start + lane);
    }
    if (lane < kWarpKeys) copy_async<4>(this->scale(lane), scale, lane < left_.size());
  }

  // Lane i names key i % 16.
  KC_DEVICE void copy_paged(const E4M3* own) const {
    if (p_.aligned_keys) return copy_chunks([&](int key) { return shuffle_pointer(own, key); });
    const int lane = lane_index();
#pragma unroll 1
    for (int key = 0; key < kWarpKeys; ++key) {
      const E4M3* source = shuffle_pointer(own, key) + 4 * lane;
      if (4 * lane >= Shape::kHeadDim) continue;
      copy_async<4>(this->tile() + Keys::offset(key, lane / 4) + lane % 4 * 4, source,
                    key < left_.size());
    }
  }

  template <class Find>
  KC_DEVICE void copy_chunks(Find start_of) const {
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += Ring::kPassKeys) {
      const int key = first + lane / Keys::kChunks;
      copy_async<16>(this->chunk_target(first), start_of(key) + lane % Keys::kChunks * 16,
                     key < left_.size());
    }
  }

  const LogitsParams& p_;
  const int32_t* pages_;
  Interval left_;
  uint32_t entry_ = 0;
};

// For pages that hold whole runs of a warp's keys. Each lane finds one of the next 32 runs, which
// leaves a step few instructions. And since a read of the table returns only after the copies
// before it, one in each step would leave a single stage in flight.
template <class Shape>
class RunStream : public KeyRing<Shape> {
 public:
  KC_DEVICE RunStream(const LogitsParams& p, int row, Interval keys,
                      typename KeyRing<Shape>::Memory& memory)
      : Ring(memory),
        p_(p),
        pages_(p.pages_of(row)),
        keys_(keys),
        count_(ceil_div(keys.size(), Ring::kStepKeys)),
        entry_(table_entry(p, pages_, keys, own_key(0))) {
#pragma unroll 1
    for (int stage = 0; stage < Ring::kStages; ++stage) refill();
  }

  // Also copies the keys past the end, which lie in the page and spoil no other's logit.
  KC_DEVICE void refill() {
    if (__builtin_expect(run_ % 32 == 0, 0)) find_runs();
    const uint32_t lane = lane_index();
    const E4M3* const source = shuffle_pointer(start_, run_) + 16 * lane;
    const E4M3* const scales = source + __shfl_sync(kAllLanes, to_scales_, run_);
    __syncwarp();
    if (run_++ < count_) {
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += Ring::kPassKeys) {
        stream_async(this->chunk_target(first), source + first * Shape::kHeadDim, true);
      }
      if (lane < kWarpKeys / 4) copy_async<16>(this->scale(4 * lane), scales, true);
    }
    this->finish_stage();
  }

 private:
  using Ring = KeyRing<Shape>;

  KC_DEVICE int own_key(int first_run) const {
    return keys_.start + (first_run + fresh_lane_index()) * Ring::kStepKeys;
  }

  KC_DEVICE void find_runs() {
    const uint32_t slot = p_.by_page_size.remainder(own_key(run_));
    start_ = page_start(p_.k, entry_) + slot * Shape::kHeadDim;
    to_scales_ = (p_.k.page_size - slot) * Shape::kHeadDim + slot * sizeof(float);
    entry_ = table_entry(p_, pages_, keys_, own_key(run_ + 32));
  }

  const LogitsParams& p_;
  const int32_t* pages_;
  Interval keys_;
  int count_, run_ = 0;
  uint32_t entry_, to_scales_;
  const E4M3* start_;
};

}  // namespace kernelcut::cuda::indexer
