// The two products of attention on mma.sync, for one warp and one tile of keys.
//
// FP8 keys and values are widened in registers. ldmatrix hands a lane four adjacent bytes where
// mma.sync expects two pairs that lie apart, so the queries are loaded in that same order, and the
// output is interleaved.
#pragma once

#include "cuda/output.cuh"
#include "cuda/tile.cuh"

namespace kernelcut::cuda {

template <class Config>
struct WarpProducts {
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  using Weight = Widened<KV>;
  using KeyTile = Tile<KV, Config::kBlockKeys, Config::kHeadDimQK>;
  using ValueTile = Tile<KV, Config::kBlockKeys, Config::kHeadDimV>;
  using Output = Accumulator<Config::kHeadDimV, kIsFp8<KV>>;

  static constexpr int kQuerySteps = Config::kHeadDimQK / 16;
  static constexpr int kScores = Config::kBlockKeys / 2;  // for each thread and 16 rows

  // 16 rows of queries in shared memory. Each lane keeps its own part, so they need no barrier.
  struct Queries {
    uint4 fragments[kQuerySteps][32];

    KC_DEVICE void load(const KernelParams& p, const HeadGroup& group, int first_row) {
      const int lane = fresh_lane_index();
      const Q* upper = group.row_of<const Q>(p, p.q, first_row + lane / 4);
      const Q* lower = group.row_of<const Q>(p, p.q, first_row + lane / 4 + 8);
#pragma unroll
      for (int step = 0; step < kQuerySteps; ++step) {
        const uint2 a = query_pairs(upper, step, lane, p.head_dim_qk);
        const uint2 b = query_pairs(lower, step, lane, p.head_dim_qk);
        fragments[step][lane] = {a.x, b.x, a.y, b.y};
      }
    }
  };

  // s = queries times keys.
  template <int kRowTiles>
  KC_DEVICE static void score(float (&s)[kRowTiles][kScores], const Queries* queries,
                              uint32_t keys) {
    constexpr int kStepsPerLoad = kIsFp8<KV> ? 2 : 1;
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kRowTiles * kScores; ++i) s[i / kScores][i % kScores] = 0.0f;
#pragma unroll
    for (int load = 0; load < kQuerySteps / kStepsPerLoad; ++load) {
      uint4 a[kStepsPerLoad][kRowTiles];
#pragma unroll
      for (int i = 0; i < kStepsPerLoad * kRowTiles; ++i) {
        a[i / kRowTiles][i % kRowTiles] =
            queries[i % kRowTiles].fragments[load * kStepsPerLoad + i / kRowTiles][lane];
      }
      const uint32_t column =
          keys + pair_offset<KeyTile>(lane % 8 + lane / 16 * 8, lane / 8 % 2, load);
#pragma unroll
      for (int sixteen = 0; sixteen < Config::kBlockKeys / 16; ++sixteen) {
        uint32_t raw[4];
        load_matrices(raw, column + sixteen * 16 * 128);
#pragma unroll
        for (int i = 0; i < 2 * kStepsPerLoad; ++i) {
          const int eight = i % 2, step = i / 2;
          uint2 b = {raw[2 * eight], raw[2 * eight + 1]};
          if constexpr (kIsFp8<KV>) b = widen<Widened<Q>, KV>(raw[2 * eight + step]);
#pragma unroll
          for (int tile = 0; tile < kRowTiles; ++tile) {
            mma<Widened<Q>>(s[tile] + 8 * sixteen + 4 * eight, a[step][tile], b.x, b.y);
          }
        }
      }
    }
  }

  // output += weights times values.
  template <int kRowTiles>
  KC_DEVICE static void accumulate(Output (&output)[kRowTiles],
                                   const float (&weights)[kRowTiles][kScores], uint32_t values) {
    const int lane = lane_index();
#pragma unroll
    for (int sixteen = 0; sixteen < Config::kBlockKeys / 16; ++sixteen) {
      uint4 a[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        a[tile] = pack_weights<Weight>(weights[tile], sixteen);
      }
      const auto add = [&](int eight, uint32_t b0, uint32_t b1) {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<Weight>(output[tile].values + 4 * eight, a[tile], b0, b1);
        }
      };
#pragma unroll
      for (int load = 0; load < ValueTile::kChunks / 2; ++load) {
        uint32_t raw[4];
        load_matrices_transposed(
            raw, values + pair_offset<ValueTile>(lane % 16, lane / 16, load) + sixteen * 16 * 128);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int chunk = 2 * load + half;
          if constexpr (kIsFp8<KV>) {
            // A register holds two dims of two keys; regroup it by dim.
            const uint2 b0 = widen<Weight, KV>(__byte_perm(raw[2 * half], 0, 0x3120));
            const uint2 b1 = widen<Weight, KV>(__byte_perm(raw[2 * half + 1], 0, 0x3120));
            add(2 * chunk, b0.x, b1.x);
            add(2 * chunk + 1, b0.y, b1.y);
          } else {
            add(chunk, raw[2 * half], raw[2 * half + 1]);
          }
        }
      }
    }
  }

 private:
  KC_DEVICE static uint2 query_pairs(const Q* row, int step, int lane, int dims) {
    const int dim = 16 * step + (kIsFp8<KV> ? 4 : 2) * (lane % 4);
    if constexpr (kIsFp8<Q>) {
      return widen<FP16, Q>(load_or_zero<uint32_t>(row, dim, dims));
    } else if constexpr (kIsFp8<KV>) {
      return load_or_zero<uint2>(row, dim, dims);
    } else {
      return {load_or_zero<uint32_t>(row, dim, dims), load_or_zero<uint32_t>(row, dim + 8, dims)};
    }
  }
};

}  // namespace kernelcut::cuda
