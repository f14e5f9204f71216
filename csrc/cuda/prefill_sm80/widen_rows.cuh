// Widens FP8 rows once, where they landed in shared memory, for all the warps that read them.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/common/tile.cuh"

namespace kernelcut::sm80 {

using namespace cuda;

// kAsQueries gives each 16 dims the order in which WarpQueries holds them over an FP8 cache.
enum class DimOrder { kPlain, kAsQueries };

// Turns kCount rows of a Narrow tile into those of a Wide one at the same address. A lane reads the
// chunks that it copied itself, so wait_copies() is all that must come first.
template <class Narrow, class Wide, int kCount, DimOrder kOrder>
KC_DEVICE void widen_rows(uint32_t rows) {
  const auto wide = [](uint32_t four) {
    return widen<typename Wide::Element, typename Narrow::Element>(four);
  };
  const int lane = fresh_lane_index(), chunk = lane % 8;
#pragma unroll
  for (int pass = 0; pass < kCount / 4; ++pass) {
    uint4 sixteens[Narrow::kBlocks];
#pragma unroll
    for (int block = 0; block < Narrow::kBlocks; ++block) {
      sixteens[block] =
          load_shared<uint4>(rows + pass_offset<Narrow>(pass, lane) + block * Narrow::kBlockBytes);
    }
    __syncwarp();
#pragma unroll
    for (int block = 0; block < Narrow::kBlocks; ++block) {
      if (8 * block + chunk >= Narrow::kChunks) continue;
      const uint4 x = sixteens[block];
      const uint2 a = wide(x.x), b = wide(x.y), c = wide(x.z), d = wide(x.w);
      const uint32_t first = rows + Wide::offset(4 * pass + lane / 8, 2 * chunk) +
                             (2 * block + chunk / 4) * Wide::kBlockBytes;
      if constexpr (kOrder == DimOrder::kPlain) {
        store_shared(first, a, b);
        store_shared(first ^ 16, c, d);
      } else {
        store_shared(first, {a.x, b.x}, {c.x, d.x});
        store_shared(first ^ 16, {a.y, b.y}, {c.y, d.y});
      }
    }
  }
}

}  // namespace kernelcut::sm80
