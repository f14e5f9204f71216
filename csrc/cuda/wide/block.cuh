// Attention for one block of rows with a wide head, on mma.sync.
//
// No warp has the registers for 16 whole rows of such a head, so kSlices warps share them. Each
// multiplies its slice of the dims of Q and K, and they add up their scores in shared memory. All
// then work out the same softmax, and each multiplies its slice of V.
#pragma once

#include "cuda/common/warp_products.cuh"
#include "cuda/wide/ring.cuh"
#include "cuda/wide/row_descales.cuh"
#include "cuda/wide/slice.cuh"

namespace kernelcut::wide {

template <class Config>
class Block {
  using KV = typename Config::KV;
  using Main = WarpProducts<Slice<Config>, KV>;
  using Rest = WarpProducts<RestOfHead<Config>, RestElement<Config>>;
  using Scores = typename Main::Scores;
  static constexpr int kKeys = Config::kBlockKeys, kSlices = Config::kSlices;
  static constexpr int kQuads = Main::RowSoftmax::kCount / 4;

  // What the warps of 16 rows share.
  struct RowGroup {
    typename Main::Queries main[kSlices];
    typename Rest::Queries rest;
    float4 scores[kSlices][kQuads][32];
  };

 public:
  static constexpr int kRows = 16 * Config::kRowGroups;
  static constexpr int kThreads = 32 * Config::kRowGroups * kSlices;
  static constexpr int kSharedBytes = Ring<Config>::kBytes + Config::kRowGroups * sizeof(RowGroup);
  static_assert(kSharedBytes <= Config::kMostSharedBytes);

  // Takes the rows from block_row on through `tiles` tiles of keys, and then calls
  // finish(first_row, output, softmax) in each warp. The first `purging` tiles push what is dirty
  // out of L2.
  template <class Finish>
  KC_DEVICE static void attend(const Params& p, const HeadGroup& group, int block_row,
                               KeyRange keys, int first_key, int tiles, Finish finish,
                               int purging = 0) {
    extern __shared__ __align__(128) char shared[];
    const int row_group = warp_index() / kSlices, slice = warp_index() % kSlices;
    const int first_row = block_row + 16 * row_group, end_key = first_key + tiles * kKeys;
    RowGroup& rows = reinterpret_cast<RowGroup*>(shared + Ring<Config>::kBytes)[row_group];
    const ScoreTerms& terms = p.terms;

    const KeySource<Config::kSparse, Config> source(p, group, keys);
    Ring<Config> ring(p, source, group.kv_head, first_key, end_key, first_key + purging * kKeys,
                      shared_address(shared));
    // One warp of each row group has this extra work, spread evenly over the SM's four schedulers.
    // Under num_splits=1 it is the same one, since that decides the order of a score's sum.
    const int slice_of_rest = p.num_splits == 1 ? 0 : row_group * kSlices / 4 % kSlices;
    const bool takes_rest = terms.rest_dims && slice == slice_of_rest;
    float main_scale[2], rest_scale[2] = {};
    keep_queries(rows.main[slice], p, group, first_row, terms.q_main,
                 slice * Slice<Config>::kHeadDimQK, terms.main_dims, terms.main_descale,
                 main_scale);
    if (takes_rest) {
      keep_queries(rows.rest, p, group, first_row, terms.q_rest, 0, terms.rest_dims,
                   terms.rest_descale, rest_scale);
    }
    typename Main::RowSoftmax softmax(p, group, first_row);
    RowDescales<Config, typename Main::RowSoftmax> descales(softmax);
    typename Main::Output output[1];

#pragma unroll 1
    for (int key = first_key; key < end_key; key += kKeys) {
      const int lane_key = source.index(p, key + lane_index());
      uint32_t tile = ring.advance(p);
      Scores s[1];
      Main::score(s, &rows.main[slice], tile + slice * Main::KeyTile::kBytes);
      scale_rows(s[0], main_scale);
      if constexpr (kScaledRows<Config>) descales.apply(s[0], tile, slice);
      if (takes_rest) add_rest(s[0], rows, tile + Ring<Config>::kRestAt, rest_scale);
      publish(s[0], rows, slice);

      if (p.latent) {
        __syncthreads();
      } else {
        tile = ring.advance(p);
      }
      add_other_slices(s[0], rows, slice);
      if constexpr (Config::kSparse) hide_skipped(s[0], source.position(lane_key) >= 0);
      typename Main::Weights weights[1];
      if constexpr (kScaledRows<Config>) {
        descales.weigh_for(output[0].values, p, group, first_row, key, s[0], weights[0], softmax);
      } else {
        softmax.weigh_for(output[0].values, p, group, first_row, key, s[0], weights[0]);
      }
      Main::accumulate(output, weights, tile + slice * Main::ValueTile::kBytes);
    }
    if constexpr (kScaledRows<Config>) descales.rebase(output[0].values, softmax);
    finish(first_row, output[0], softmax);
  }

 private:
  // Sets `scale` to what turns the dot products of this lane's two rows into scores.
  template <class Queries>
  KC_DEVICE static void keep_queries(Queries& queries, const Params& p, const HeadGroup& group,
                                     int first_row, const TensorView& q, int skipped, int dims,
                                     const HeadScalars& key_descale, float (&scale)[2]) {
    typename Queries::Rows pairs;
    Queries::fetch(pairs, p, group, first_row, q, skipped, dims);
    const int row = first_row + fresh_lane_index() / 4;
    const float2 unit = queries.keep(pairs);
    scale[0] = p.term_scale<Config>(group, row, key_descale) * unit.x;
    scale[1] = p.term_scale<Config>(group, row + 8, key_descale) * unit.y;
  }

  KC_DEVICE static void add_rest(Scores& s, const RowGroup& rows, uint32_t tile,
                                 const float (&scale)[2]) {
    Scores rest[1];
    Rest::score(rest, &rows.rest, tile);
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) s[i] = fmaf(rest[0][i], scale[row_of_element(i)], s[i]);
  }

  KC_DEVICE static void publish(const Scores& s, RowGroup& rows, int slice) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      rows.scores[slice][i][lane_index()] = {s[4 * i], s[4 * i + 1], s[4 * i + 2], s[4 * i + 3]};
    }
  }

  // Adds in pairs, and never fused, so that every slice gets the same bits.
  KC_DEVICE static void add_other_slices(Scores& s, const RowGroup& rows, int slice) {
    static_assert(kSlices == 2 || kSlices == 4);
    const auto add = [](float4 a, float4 b) {
      return float4{__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z),
                    __fadd_rn(a.w, b.w)};
    };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto across = [&](int bits) { return rows.scores[slice ^ bits][i][lane_index()]; };
      float4 sum = add({s[4 * i], s[4 * i + 1], s[4 * i + 2], s[4 * i + 3]}, across(1));
      if constexpr (kSlices == 4) sum = add(sum, add(across(2), across(3)));
      s[4 * i] = sum.x, s[4 * i + 1] = sum.y, s[4 * i + 2] = sum.z, s[4 * i + 3] = sum.w;
    }
  }

  // Lane i says whether the tile's i-th key is there.
  KC_DEVICE static void hide_skipped(Scores& s, bool present) {
    static_assert(kKeys <= 32);
    const uint32_t columns = __ballot_sync(kAllLanes, present) >> 2 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      if (!(columns >> column_of_element(i) & 1)) s[i] = -kInfinity;
    }
  }
};

}  // namespace kernelcut::wide
