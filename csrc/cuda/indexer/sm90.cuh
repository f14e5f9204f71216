// The indexer on Hopper's FP8 wgmma, with the keys in registers. A warpgroup waits for each of its
// products: while it sums the heads, the processor's other warpgroups use the tensor cores.
#pragma once

#include "cuda/common/hopper_ptx.cuh"
#include "cuda/indexer/steps.cuh"

namespace kernelcut::sm90 {

template <int kHeadDim, int kColumns>
class IndexerProducts {
 public:
  using Queries = Tile<E4M3, kColumns, kHeadDim>;
  using Dots = float[cuda::indexer::kPassColumns / 2];

  // 16 dims of one column.
  KC_DEVICE static void stage_query(uint32_t tile, int column, int chunk, const E4M3* source,
                                    bool valid) {
    copy_async<16>(tile + Queries::offset(column, chunk), source, valid);
  }

  KC_DEVICE static void publish_queries() { fence_async_proxy(); }

  KC_DEVICE explicit IndexerProducts(const cuda::indexer::KeyFragments<kHeadDim>& keys) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* words = keys.words[step];
      keys_[step] = {words[0], words[1], words[2], words[3]};
    }
  }

  KC_DEVICE void start(Dots& dots, uint32_t tile, int first_column) const {
    const Operand<Queries> queries(tile + first_column * 128);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Product::run(dots, keys_[step], queries.columns(step), step > 0);
    }
    commit_products();
  }

  KC_DEVICE void finish(Dots& dots) const {
    wait_products<0>();
    pin(dots);
  }

 private:
  using Product = Wgmma<typename Queries::Element, cuda::indexer::kPassColumns, true>;
  static constexpr int kSteps = kHeadDim / 32;

  uint4 keys_[kSteps];
};

template <class Config>
void run_indexer(const IndexerParams& p, LaunchContext& context) {
  cuda::indexer::run_steps<Config, IndexerProducts>(p, context);
}

}  // namespace kernelcut::sm90
