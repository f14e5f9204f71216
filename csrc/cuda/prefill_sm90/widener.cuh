// The warpgroup that turns tiles of FP8 into 16 bits, on their way to the consumers.
#pragma once

#include "cuda/prefill_sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

template <class From, class To>
class TileWidener {
 public:
  KC_DEVICE TileWidener(From from, To to) : from_(from), to_(to) {}

  KC_DEVICE void widen_next(int warp) {
    using Source = typename From::Tile;
    using Target = typename To::Tile;
    using Wide = typename Target::Element;
    using Narrow = typename Source::Element;
    constexpr int kPasses = Target::kBlockBytes / (16 * 128);
    // Rows 4 apart lie in opposite halves of the banks.
    const int lane = fresh_lane_index(), row = warp + lane / 8 * 4, chunk = lane % 8;
    const uint32_t source = from_.tile(from_at_) + chunk % 2 * 8;
    const uint32_t target = to_.tile(to_at_) + Target::offset(row, chunk);
    from_.wait_full(from_at_);
    to_.wait_empty(to_at_);
#pragma unroll
    for (int block = 0; block < Target::kBlocks; ++block) {
      const uint32_t column = source + (Source::offset(row, chunk / 2) ^ block % 2 * 64) +
                              block / 2 * Source::kBlockBytes;
      uint2 eights[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        eights[pass] = load_shared<uint2>(column + pass * 16 * 128);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        store_shared(target + block * Target::kBlockBytes + pass * 16 * 128,
                     widen<Wide, Narrow>(eights[pass].x), widen<Wide, Narrow>(eights[pass].y));
      }
    }
    fence_async_proxy();
    to_.full(to_at_).arrive();
    from_.empty(from_at_).arrive();
    from_at_.advance(), to_at_.advance();
  }

 private:
  From from_;
  To to_;
  typename From::At from_at_;
  typename To::At to_at_;
};

template <class Config>
KC_DEVICE void run_widener(const SharedMemory<Config>& shared, int warp) {
  TileWidener keys(shared.stored_keys, shared.keys);
  TileWidener values(shared.stored_values, shared.values);
  shared.for_each_work([&](const Work&, int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if constexpr (SharedMemory<Config>::kWidensKeys) keys.widen_next(warp);
      values.widen_next(warp);
    }
  });
}

}  // namespace kernelcut::sm90
