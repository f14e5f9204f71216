// The two products of WarpProducts over tiles of NVFP4.
//
// ldmatrix hands a lane eight adjacent dims of a key, or four of two keys. The queries are loaded
// in the order in which those widen, and a lane ends with runs of eight dims of the output.
#pragma once

#include "cuda/common/nvfp4_tile.cuh"

namespace kernelcut::cuda {

// Adds to `s`.
template <class KeyTile, int kKeys, int kRowTiles, class Scores, class Queries>
KC_DEVICE void score_nvfp4(Scores (&s)[kRowTiles], const Queries* queries, uint32_t keys) {
  const int lane = lane_index();
  const uint32_t matrix_row =
      keys + (lane % 8 + lane / 16 * 8) * KeyTile::kRowBytes + lane / 8 % 2 * 16;
  const uint32_t scale_row = keys + lane / 4 * KeyTile::kRowBytes + KeyTile::kScalesAt;
  const uint32_t own_blocks = lane % 4 < 2 ? 0x20 : 0x31;
#pragma unroll
  for (int load = 0; load < KeyTile::kChunks / 2; ++load) {
    uint4 a[4][kRowTiles];
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      a[i % 4][i / 4] = queries[i / 4].fragments[4 * load + i % 4][lane];
    }
#pragma unroll
    for (int first = 0; first < kKeys; first += 16) {
      uint32_t raw[4];
      load_matrices(raw, matrix_row + first * KeyTile::kRowBytes + 32 * load);
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const uint32_t at = scale_row + (first + 8 * eight) * KeyTile::kRowBytes + 4 * load;
        const uint32_t scales = widen_scales(__byte_perm(load_shared<uint32_t>(at), 0, own_blocks));
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const uint32_t values = raw[2 * eight + step / 2];
          const uint32_t scale = __byte_perm(scales, 0, step < 2 ? 0x1010 : 0x3232);
          const uint32_t b0 = widen_nvfp4(values, step % 2 * 2, scale);
          const uint32_t b1 = widen_nvfp4(values, step % 2 * 2 + 1, scale);
#pragma unroll
          for (int tile = 0; tile < kRowTiles; ++tile) {
            mma<FP16>(s[tile] + first / 2 + 4 * eight, a[step][tile], b0, b1);
          }
        }
      }
    }
  }
}

template <class ValueTile, int kKeys, int kRowTiles, class Output, class Weights>
KC_DEVICE void accumulate_nvfp4(Output (&output)[kRowTiles], const Weights (&weights)[kRowTiles],
                                uint32_t values) {
  const int lane = lane_index();
  const uint32_t matrix_row = values + lane % 16 * ValueTile::kRowBytes + lane / 16 * 16;
  const uint32_t scale_row = values + 2 * (lane % 4) * ValueTile::kRowBytes + ValueTile::kScalesAt;
  const uint32_t own_blocks = lane < 16 ? 0x6240 : 0x7351;
#pragma unroll
  for (int first = 0; first < kKeys; first += 16) {
#pragma unroll
    for (int load = 0; load < ValueTile::kChunks / 2; ++load) {
      uint32_t raw[4], blocks[2];
      load_matrices_transposed(raw, matrix_row + first * ValueTile::kRowBytes + 32 * load);
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const uint32_t at = scale_row + (first + 8 * eight) * ValueTile::kRowBytes + 4 * load;
        blocks[eight] = __byte_perm(load_shared<uint32_t>(at),
                                    load_shared<uint32_t>(at + ValueTile::kRowBytes), own_blocks);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t scales[2] = {widen_scales(blocks[0] >> 16 * half),
                                    widen_scales(blocks[1] >> 16 * half)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t b0 = widen_nvfp4(raw[2 * half], j, scales[0]);
          const uint32_t b1 = widen_nvfp4(raw[2 * half + 1], j, scales[1]);
#pragma unroll
          for (int tile = 0; tile < kRowTiles; ++tile) {
            mma<FP16>(output[tile].values + 16 * (2 * load + half) + 4 * j,
                      weights[tile][first / 16], b0, b1);
          }
        }
      }
    }
  }
}

}  // namespace kernelcut::cuda
