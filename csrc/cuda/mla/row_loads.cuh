// How a warp brings 16 rows of queries or keys into a tile: copied as they are, or widened.
#pragma once

#include "cuda/mla/shared_memory.cuh"

namespace kernelcut::mla {

// As load_box for the one KV head. What is not read again is the first that L2 gives up, which
// leaves the partial results there.
KC_DEVICE void load_key_box(uint32_t target, const CUtensorMap& map, Barrier full, int dim,
                            KeyPlace first, Reuse reuse) {
  uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, 0, %5}], [%2], %6;" ::"r"(target),
      "l"(&map), "r"(full.address), "r"(dim), "r"(first.slot), "r"(first.page),
      "l"(reuse == Reuse::kNone ? once : again)
      : "memory");
}

// Lane i names row i % 16, and a null row becomes zeros. store() writes kDims columns, and
// announce() completes the warp's share of a barrier once everything stored so far has landed.
template <class Stored, class T, int kDims, bool kWidens = kIsFp8<Stored>>
class Rows {
 public:
  KC_DEVICE explicit Rows(const Stored* lane_row) : lane_row_(lane_row) {}

  KC_DEVICE void store(uint32_t target) const {
    using Target = Tile<Stored, kKeys, kDims>;
    gather_rows<Target, kWarpRows>(target, lane_row_, kDims, false, lane_index());
  }

  // The warp does not wait for its copies, so the proxy fence is left to their readers.
  KC_DEVICE static void announce(Barrier full) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full.address) : "memory");
    full.arrive();
  }

 private:
  const Stored* lane_row_;
};

// Shared memory has no room for FP8 rows to land in, so they wait in registers.
template <class Stored, class T, int kDims>
class Rows<Stored, T, kDims, true> {
 public:
  KC_DEVICE explicit Rows(const Stored* lane_row) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Stored* row = shuffle_pointer(lane_row, 4 * pass + lane_index() / 8);
      const uint2* own = reinterpret_cast<const uint2*>(row) + lane_index() % 8;
#pragma unroll
      for (int block = 0; block < Target::kBlocks; ++block) {
        eights_[pass][block] = row ? __ldg(own + 8 * block) : uint2{};
      }
    }
  }

  KC_DEVICE void store(uint32_t target) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int block = 0; block < Target::kBlocks; ++block) {
        const uint2 eight = eights_[pass][block];
        store_shared(target + pass_offset<Target>(pass, lane_index()) + block * Target::kBlockBytes,
                     widen<T, Stored>(eight.x), widen<T, Stored>(eight.y));
      }
    }
  }

  KC_DEVICE static void announce(Barrier full) { full.arrive(); }

 private:
  using Target = Tile<T, kKeys, kDims>;
  static constexpr int kPasses = kWarpRows / 4;

  uint2 eights_[kPasses][Target::kBlocks];
};

}  // namespace kernelcut::mla
