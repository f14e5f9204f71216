// Tiles in shared memory, and copying rows into them from anywhere.
#pragma once

#include "cuda/ptx.cuh"

namespace kernelcut::cuda {

// Rows are cut into blocks of 128 bytes, whose 16-byte chunks are swizzled by the row. This is
// free of bank conflicts for ldmatrix, and is the 128-byte swizzle of TMA and wgmma.
template <class T, int kRows, int kColumns>
struct Tile {
  using Element = T;
  static constexpr int kChunks = kColumns * sizeof(T) / 16;
  static constexpr int kBlocks = (kChunks + 7) / 8;
  static constexpr int kBlockBytes = kRows * 128;
  static constexpr int kBytes = kBlocks * kBlockBytes;

  KC_DEVICE static uint32_t offset(int row, int chunk) {
    return chunk / 8 * kBlockBytes + row * 128 + ((chunk ^ row) & 7) * 16;
  }
};

// Tile::offset(row, 2 * pair + half), in a form that leaves one XOR when `pair` is a constant.
template <class Tile>
KC_DEVICE uint32_t pair_offset(int row, int half, int pair) {
  return (Tile::offset(row, half & 1) ^ (pair % 4 * 32)) + pair / 4 * Tile::kBlockBytes;
}

// Zeros for a null row, and from `columns` on.
template <class Word, class T>
KC_DEVICE Word load_or_zero(const T* row, int column, int columns) {
  Word word = {};
  if (row && column < columns) word = __ldg(reinterpret_cast<const Word*>(row + column));
  return word;
}

enum class Reuse { kLikely, kNone };

namespace detail {

template <class Tile, int kCount, Reuse kReuse, bool kUnrolled, bool kNarrow>
KC_DEVICE void gather_rows(uint32_t tile, int first_row, const char* lane_row, int row_bytes) {
  const int lane = kUnrolled ? lane_index() : fresh_lane_index(), chunk = lane % 8;
#pragma unroll(kUnrolled ? kCount / 4 : 1)
  for (int pass = 0; pass < kCount / 4; ++pass) {
    const int index = 4 * pass + lane / 8;
    const char* row = shuffle_pointer(lane_row, index);
    const uint32_t first_target = tile + Tile::offset(first_row + index, chunk);
#pragma unroll
    for (int block = 0; block < Tile::kBlocks; ++block) {
      if (8 * block + 8 > Tile::kChunks && 8 * block + chunk >= Tile::kChunks) continue;
      const int byte = 128 * block + 16 * chunk;
      const uint32_t target = first_target + block * Tile::kBlockBytes;
      const bool valid = row && byte < row_bytes;
      if constexpr (kNarrow) {
        copy_async<8>(target, row + byte, valid);
        copy_async<8>(target + 8, row + byte + 8, row && byte + 8 < row_bytes);
      } else if constexpr (kReuse == Reuse::kNone) {
        stream_async(target, row + byte, valid);
      } else {
        copy_async<16>(target, row + byte, valid);
      }
    }
  }
}

}  // namespace detail

// A warp copies kCount rows, of which lane i names row first_row + i. Null rows and the columns
// from `columns` on become zeros, so that unused memory never reaches a product.
template <class Tile, int kCount, Reuse kReuse = Reuse::kLikely, bool kUnrolled = true>
KC_DEVICE void gather_rows(uint32_t tile, int first_row, const typename Tile::Element* lane_row,
                           int columns, bool narrow) {
  static_assert(kCount <= 32 && kCount % 4 == 0);
  const char* bytes = reinterpret_cast<const char*>(lane_row);
  const int row_bytes = columns * sizeof(*lane_row);
  if (kIsFp8<typename Tile::Element> && narrow) {
    detail::gather_rows<Tile, kCount, kReuse, false, true>(tile, first_row, bytes, row_bytes);
  } else {
    detail::gather_rows<Tile, kCount, kReuse, kUnrolled, false>(tile, first_row, bytes, row_bytes);
  }
}

}  // namespace kernelcut::cuda
