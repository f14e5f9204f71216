// Prefill on mma.sync. A block takes a run of packed rows through all their keys, loading V while
// it works on K and the next K while it works on V.
#pragma once

#include <utility>

#include "cuda/key_loads.cuh"
#include "cuda/runtime.h"
#include "cuda/sm80/widen_rows.cuh"
#include "cuda/warp_products.cuh"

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

  // Numbering row blocks from here leaves every sequence room for its own, with no prefix sum.
  KC_INLINE static int first_block(int sequence, int q_start, int group) {
    return int64_t{q_start} * group / kRows + sequence;
  }
};

template <class Config>
KC_DEVICE Sequence sequence_of_block(const KernelParams& p, int block) {
  int low = 0;
  for (int count = p.batch; count > 1;) {
    const int stride = ceil_div(count, 32), probe = low + lane_index() * stride;
    const bool before =
        probe < low + count && PrefillShape<Config>::first_block(probe, p.cu_seqlens_q[probe],
                                                                 p.by_group.value()) <= block;
    const int skipped = stride * max(0, __popc(__ballot_sync(kAllLanes, before)) - 1);
    low += skipped;
    count = min(stride, count - skipped);
  }
  return load_sequence(p, low);
}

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
  using Shape = PrefillShape<Config>;
  const int index = gridDim.x - 1 - blockIdx.x;  // late rows see the most keys, so they go first
  const int block = index / p.kv_heads;
  const HeadGroup group = {sequence_of_block<Config>(p, block), index % p.kv_heads};
  const Sequence& sequence = group.sequence;
  const int block_row =
      (block - Shape::first_block(sequence.index, sequence.q_start, p.by_group.value())) *
      Shape::kRows;
  if (!sequence.served_by(p) || block_row < 0 || block_row >= group.rows(p)) return;
  prefill_block<Config>(p, group, block_row, std::make_index_sequence<Config::kRowTiles>{});
}

template <class Config>
void prefill(const AttentionParams& p, LaunchContext& context) {
  using Shape = PrefillShape<Config>;
  static Kernel kernel(prefill_kernel<Config>, 32 * Config::kWarps, Shape::kSharedBytes);
  const int64_t row_blocks = Shape::first_block(p.batch, p.total_q, p.group());
  kernel.launch(context, row_blocks * p.kv_heads, Start::kInOrder, KernelParams::of<Config>(p));
}

}  // namespace kernelcut::sm80
