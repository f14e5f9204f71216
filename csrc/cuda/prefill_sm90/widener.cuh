// The warpgroup that turns tiles of FP8 into 16 bits, on their way to the consumers.
#pragma once

#include "cuda/prefill_sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

// Where a lane reads its first eight bytes of a tile, and where it writes them.
struct LaneOffsets {
  uint32_t source, target;
};

template <class From, class To>
class TileWidener {
 public:
  KC_DEVICE TileWidener(From from, To to) : from_(from), to_(to) {}

  KC_DEVICE void widen_next(LaneOffsets lane) {
    using Source = typename From::Tile;
    using Target = typename To::Tile;
    using Wide = typename Target::Element;
    using Narrow = typename Source::Element;
    constexpr int kPasses = Target::kBlockBytes / (16 * 128);
    // Or the compiler keeps every address that follows from these, and runs out of registers.
    asm volatile("" : "+r"(lane.source), "+r"(lane.target));
    const uint32_t target = to_.tile(to_at_) + lane.target;
    from_.wait_full(from_at_);
    to_.wait_empty(to_at_);
#pragma unroll
    for (int block = 0; block < Target::kBlocks; ++block) {
      const uint32_t column =
          from_.tile(from_at_) + (lane.source ^ block % 2 * 64) + block / 2 * Source::kBlockBytes;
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
  using Shared = SharedMemory<Config>;
  // Rows 4 apart lie in opposite halves of the banks.
  const int row = warp + lane_index() / 8 * 4, chunk = lane_index() % 8;
  const LaneOffsets lane = {Shared::StoredValues::Tile::offset(row, chunk / 2) + chunk % 2 * 8,
                            Shared::Values::Tile::offset(row, chunk)};
  shared.for_each_work([&](const Work&, int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if constexpr (Shared::kWidensKeys) keys.widen_next(lane);
      values.widen_next(lane);
    }
  });
}

}  // namespace kernelcut::sm90
