// The two products of attention on mma.sync, for one warp and one tile of keys.
//
// Tiles that hold bytes are widened to FP16 in registers. ldmatrix hands a lane four adjacent bytes
// where mma.sync expects two pairs that lie apart, so the queries are loaded in that same order,
// and the output is interleaved.
#pragma once

#include "cuda/common/nvfp4_products.cuh"
#include "cuda/common/output.cuh"
#include "cuda/common/tile.cuh"

namespace kernelcut::cuda {

// 16 rows of queries in shared memory. Each lane keeps its own part, so they need no barrier.
template <class Config>
struct WarpQueries {
  static constexpr int kSteps = Config::kHeadDimQK / 16;
  uint4 fragments[kSteps][32];

  using Rows = uint2[2][kSteps];  // this lane's part, in registers

  KC_DEVICE static void fetch(Rows& pairs, const KernelParams& p, const HeadGroup& group,
                              int first_row) {
    fetch(pairs, p, group, first_row, p.q, 0, p.head_dim_qk);
  }

  // The columns of `q` from `skipped` on, of which those from `dims` on are zeros.
  KC_DEVICE static void fetch(Rows& pairs, const KernelParams& p, const HeadGroup& group,
                              int first_row, const TensorView& q, int skipped, int dims) {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      fetch_row(pairs[r], group.row_of<const Q, Config>(p, q, first_row + lane / 4 + 8 * r), lane,
                skipped, dims);
    }
  }

  // Returns what one stands for in this lane's two rows.
  KC_DEVICE float2 keep(Rows& pairs) {
    const int lane = fresh_lane_index();
    float2 unit = {1.0f, 1.0f};
    if constexpr (std::is_same_v<Q, BF16> && kIsQuantised<KV>)
      unit = {to_fp16(pairs[0]), to_fp16(pairs[1])};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint2 a = pairs[0][step], b = pairs[1][step];
      if constexpr (kIsFp8<Q>) a = widen<FP16, Q>(a.x), b = widen<FP16, Q>(b.x);
      fragments[step][lane] = {a.x, b.x, a.y, b.y};
    }
    if constexpr (kIsNvfp4<KV>) unit = {kNvfp4Unit * unit.x, kNvfp4Unit * unit.y};
    return unit;
  }

 private:
  using Q = typename Config::Q;
  using KV = typename Config::KV;

  KC_DEVICE static void fetch_row(uint2 (&pairs)[kSteps], const Q* row, int lane, int skipped,
                                  int dims) {
    const int first_dim = skipped + kLaneDims<KV> * (lane % 4);
    const int left = row ? dims - first_dim : 0;
    const auto word = [&](auto zero, int dim) {
      return dim < left ? __ldg(reinterpret_cast<const decltype(zero)*>(row + first_dim + dim))
                        : zero;
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kIsFp8<Q>) {
        pairs[step].x = word(0u, 16 * step);
      } else if constexpr (kIsNvfp4<KV>) {
        const int dim = step / 2 * 32 + step % 2 * 2;
        const uint32_t low = word(0u, dim), high = word(0u, dim + 4);
        pairs[step] = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
      } else if constexpr (kIsQuantised<KV>) {
        pairs[step] = word(uint2{}, 16 * step);
      } else {
        pairs[step] = {word(0u, 16 * step), word(0u, 16 * step + 8)};
      }
    }
  }

  KC_DEVICE static float to_fp16(uint2 (&pairs)[kSteps]) {
    RowInFp16 row;
#pragma unroll
    for (const uint2& x : pairs) row.measure(x.x), row.measure(x.y);
    const float unit = row.settle();
#pragma unroll
    for (uint2& x : pairs) x = {row.convert(x.x), row.convert(x.y)};
    return unit;
  }
};

// `Held` is the type of the keys and values in shared memory, where a tile may be some rows of one
// that has kAllKeys.
template <class Config, class Held, int kAllKeys = Config::kBlockKeys>
struct WarpProducts {
  using Wide = Widened<Held>;
  using KeyTile = RowsOfTile<Held, Config::kBlockKeys, Config::kHeadDimQK, kAllKeys>;
  using ValueTile = RowsOfTile<Held, Config::kBlockKeys, Config::kHeadDimV, kAllKeys>;
  using Queries = WarpQueries<Config>;
  using RowSoftmax = Softmax<Wide, Config::kBlockKeys, Config>;
  using Scores = typename RowSoftmax::Scores;
  using Weights = typename RowSoftmax::Weights;
  using Output = Accumulator<Config::kHeadDimV, Held>;

  // s = queries times keys.
  template <int kRowTiles>
  KC_DEVICE static void score(Scores (&s)[kRowTiles], const Queries* queries, uint32_t keys) {
    constexpr int kCount = RowSoftmax::kCount;
#pragma unroll
    for (int i = 0; i < kRowTiles * kCount; ++i) s[i / kCount][i % kCount] = 0.0f;
    if constexpr (kIsNvfp4<Held>) {
      score_nvfp4<KeyTile, Config::kBlockKeys>(s, queries, keys);
    } else {
      add_scores(s, queries, keys);
    }
  }

  // output += weights times values.
  template <int kRowTiles>
  KC_DEVICE static void accumulate(Output (&output)[kRowTiles], const Weights (&weights)[kRowTiles],
                                   uint32_t values) {
    if constexpr (kIsNvfp4<Held>) {
      accumulate_nvfp4<ValueTile, Config::kBlockKeys>(output, weights, values);
    } else {
      add_values(output, weights, values);
    }
  }

 private:
  template <int kRowTiles>
  KC_DEVICE static void add_scores(Scores (&s)[kRowTiles], const Queries* queries, uint32_t keys) {
    constexpr int kStepsPerLoad = kIsQuantised<Held> ? 2 : 1;
    const int lane = lane_index();
#pragma unroll
    for (int load = 0; load < Queries::kSteps / kStepsPerLoad; ++load) {
      uint4 a[kStepsPerLoad][kRowTiles];
#pragma unroll
      for (int i = 0; i < kStepsPerLoad * kRowTiles; ++i) {
        const int step = i / kRowTiles, tile = i % kRowTiles;
        a[step][tile] = queries[tile].fragments[load * kStepsPerLoad + step][lane];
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
          if constexpr (kIsQuantised<Held>) b = widen<Wide, Held>(raw[2 * eight + step]);
#pragma unroll
          for (int tile = 0; tile < kRowTiles; ++tile) {
            mma<Wide>(s[tile] + 8 * sixteen + 4 * eight, a[step][tile], b.x, b.y);
          }
        }
      }
    }
  }

  template <int kRowTiles>
  KC_DEVICE static void add_values(Output (&output)[kRowTiles], const Weights (&weights)[kRowTiles],
                                   uint32_t values) {
    const int lane = lane_index();
#pragma unroll
    for (int sixteen = 0; sixteen < Config::kBlockKeys / 16; ++sixteen) {
      const auto add = [&](int eight, uint32_t b0, uint32_t b1) {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<Wide>(output[tile].values + 4 * eight, weights[tile][sixteen], b0, b1);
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
          if constexpr (kIsQuantised<Held>) {
            // A register holds two dims of two keys; regroup it by dim.
            const uint2 b0 = widen<Wide, Held>(__byte_perm(raw[2 * half], 0, 0x3120));
            const uint2 b1 = widen<Wide, Held>(__byte_perm(raw[2 * half + 1], 0, 0x3120));
            add(2 * chunk, b0.x, b1.x);
            add(2 * chunk + 1, b0.y, b1.y);
          } else {
            add(chunk, raw[2 * half], raw[2 * half + 1]);
          }
        }
      }
    }
  }
};

}  // namespace kernelcut::cuda
