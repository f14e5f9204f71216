// Prefill on mma.sync. A block takes a run of packed rows through all their keys, loading V while
// it works on K and the next K while it works on V.
#pragma once

#include <utility>

#include "cuda/common/key_loads.cuh"
#include "cuda/common/row_blocks.cuh"
#include "cuda/common/runtime.h"
#include "cuda/common/warp_products.cuh"
#include "cuda/prefill_sm80/widen_rows.cuh"

namespace kernelcut::sm80 {

using namespace cuda;

template <class Config>
struct PrefillShape {
  using Products = WarpProducts<Config, Widened<typename Config::KV>>;
  static constexpr int kRows = 16 * Config::kRowTiles * Config::kWarps;
  static constexpr int kQueryBytes = kRows * Config::kHeadDimQK * 2;
  static constexpr int kSharedBytes =
      Products::KeyTile::kBytes + Products::ValueTile::kBytes + kQueryBytes;
  static_assert(kSharedBytes <= 99 * 1024, "sm86, sm89 and sm120 give a block 99 KB");
};

template <class Config, size_t... kTile>
KC_DEVICE void prefill_block(const KernelParams& p, const HeadGroup& group, int block_row,
                             std::index_sequence<kTile...>) {
  using Shape = PrefillShape<Config>;
  using Products = typename Shape::Products;
  using KV = typename Config::KV;
  using KeyTile = typename Products::KeyTile;
  using ValueTile = typename Products::ValueTile;
  using StoredKeys = Tile<KV, Config::kBlockKeys, Config::kHeadDimQK>;
  using StoredValues = Tile<KV, Config::kBlockKeys, Config::kHeadDimV>;
  constexpr int kRowTiles = Config::kRowTiles, kKeys = Config::kBlockKeys;
  constexpr int kWarpKeys = kKeys / Config::kWarps;

  extern __shared__ __align__(128) uint4 tiles[];
  const int warp = warp_index();
  const uint32_t k_tile = shared_address(tiles), v_tile = k_tile + KeyTile::kBytes;
  auto* queries = reinterpret_cast<typename Products::Queries*>(
                      tiles + (KeyTile::kBytes + ValueTile::kBytes) / 16) +
                  warp * kRowTiles;

  const uint32_t k_rows = k_tile + warp * kWarpKeys * 128, v_rows = k_rows + KeyTile::kBytes;
  const int first_row = block_row + 16 * kRowTiles * warp;
  const KeyRange keys = group.visible(p, block_row, Shape::kRows);
  int first_key = (keys.begin / kKeys + key_tiles<kKeys>(keys) - 1) * kKeys;
  KeyRun<kWarpKeys> run(p, group, first_key + warp * kWarpKeys, keys);
  const auto load = [&](auto tile, const TensorView& tensor, int dims, uint32_t rows) {
    run.template copy<decltype(tile), Reuse::kLikely>(p, group, keys, tensor, dims, rows);
    commit_copies();
  };
  const auto start_rows = [&](int tile) {
    typename Products::Queries::Rows rows;
    Products::Queries::fetch(rows, p, group, first_row + 16 * tile);
    return typename Products::RowSoftmax(p, group, first_row + 16 * tile, queries[tile].keep(rows));
  };

  load(StoredKeys{}, p.k, p.head_dim_qk, k_rows);
  typename Products::RowSoftmax softmax[] = {start_rows(kTile)...};
  typename Products::Output output[kRowTiles];
  for (bool more = true; more; first_key -= kKeys) {
    more = first_key > keys.begin;
    wait_copies<0>();
    if constexpr (kIsFp8<KV>)
      widen_rows<StoredKeys, KeyTile, kWarpKeys, DimOrder::kAsQueries>(k_rows);
    __syncthreads();
    load(StoredValues{}, p.v, p.head_dim_v, v_rows);
    run = {p, group, run.first_key() - kKeys, keys};
    typename Products::Scores s[kRowTiles];
    Products::score(s, queries, k_tile);

    wait_copies<0>();
    if constexpr (kIsFp8<KV>)
      widen_rows<StoredValues, ValueTile, kWarpKeys, DimOrder::kPlain>(v_rows);
    __syncthreads();
    if (more) load(StoredKeys{}, p.k, p.head_dim_qk, k_rows);
    typename Products::Weights weights[kRowTiles];
    (softmax[kTile].weigh_for(output[kTile].values, p, group, first_row + 16 * kTile, first_key,
                              s[kTile], weights[kTile]),
     ...);
    Products::accumulate(output, weights, v_tile);
  }
  (store_output<Config>(p, group, first_row + 16 * kTile, output[kTile], softmax[kTile]), ...);
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps)
    prefill_kernel(const __grid_constant__ KernelParams p) {
  RowBlocks<PrefillShape<Config>::kRows>::visit_own(p, [&](const HeadGroup& group, int block_row) {
    prefill_block<Config>(p, group, block_row, std::make_index_sequence<Config::kRowTiles>{});
  });
}

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  using Shape = PrefillShape<Config>;
  static Kernel kernel(prefill_kernel<Config>, 32 * Config::kWarps, Shape::kSharedBytes);
  kernel.launch(context, RowBlocks<Shape::kRows>::grid(p), Start::kInOrder,
                KernelParams::of<Config>(p));
}

}  // namespace kernelcut::sm80
