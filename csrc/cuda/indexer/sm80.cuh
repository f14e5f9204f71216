// The indexer on mma.sync, which multiplies FP8 values as FP16.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/indexer/steps.cuh"

namespace kernelcut::sm80 {

// A lane has four neighbouring dims of a key where mma expects two pairs that lie 8 apart. The
// queries are staged in the same order, so the dot products are unchanged.
template <int kHeadDim, int kColumns>
class IndexerProducts {
 public:
  using Queries = cuda::Tile<FP16, kColumns, kHeadDim>;
  using Dots = float[cuda::indexer::kPassColumns / 2];

  // 16 dims of one column.
  KC_DEVICE static void stage_query(uint32_t tile, int column, int chunk, const E4M3* source,
                                    bool valid) {
    const uint4 bytes = valid ? *reinterpret_cast<const uint4*>(source) : uint4{};
    const uint2 a = widen(bytes.x), b = widen(bytes.y), c = widen(bytes.z), d = widen(bytes.w);
    cuda::store_shared(tile + cuda::pair_offset<Queries>(column, 0, chunk), {a.x, b.x}, {c.x, d.x});
    cuda::store_shared(tile + cuda::pair_offset<Queries>(column, 1, chunk), {a.y, b.y}, {c.y, d.y});
  }

  KC_DEVICE static void publish_queries() {}

  KC_DEVICE explicit IndexerProducts(const cuda::indexer::KeyFragments<kHeadDim>& keys) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* words = keys.words[step / 2] + step % 2 * 2;
      const uint2 upper = widen(words[0]), lower = widen(words[1]);
      keys_[step] = {upper.x, lower.x, upper.y, lower.y};
    }
  }

  KC_DEVICE void start(Dots& dots, uint32_t tile, int first_column) const {
    const int lane = cuda::lane_index();
#pragma unroll
    for (float& dot : dots) dot = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t first = tile + first_column * 128 +
                             cuda::pair_offset<Queries>(lane / 16 * 8 + lane % 8, lane / 8, step);
#pragma unroll
      for (int column = 0; column < cuda::indexer::kPassColumns; column += 16) {
        uint32_t queries[4];
        cuda::load_matrices(queries, first + column * 128);
        cuda::mma<FP16>(dots + column / 2, keys_[step], queries[0], queries[1]);
        cuda::mma<FP16>(dots + column / 2 + 4, keys_[step], queries[2], queries[3]);
      }
    }
  }

  KC_DEVICE void finish(Dots&) const {}

 private:
  static constexpr int kSteps = kHeadDim / 16;

  KC_DEVICE static uint2 widen(uint32_t four) { return cuda::widen<FP16, E4M3>(four); }

  uint4 keys_[kSteps];
};

template <class Config>
void run_indexer(const IndexerParams& p, LaunchContext& context) {
  cuda::indexer::run_steps<Config, IndexerProducts>(p, context);
}

}  // namespace kernelcut::sm80
