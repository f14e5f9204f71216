// A tile of NVFP4 rows in shared memory, and widening them to FP16 in registers.
#pragma once

#include "common/nvfp4.h"
#include "cuda/common/convert.cuh"
#include "cuda/common/tile.cuh"

namespace kernelcut::cuda {

// A row is its values and then its scales. An odd number of chunks keeps ldmatrix off one bank.
template <int kRows, int kColumns>
struct Tile<NVFP4, kRows, kColumns> {
  static_assert(kColumns % 64 == 0 && kColumns <= 256);
  using Element = NVFP4;
  static constexpr int kChunks = kColumns / 32, kScalesAt = 16 * kChunks;
  static constexpr int kRowBytes = kScalesAt + 16, kBytes = kRows * kRowBytes;
};

// A warp copies kCount rows, of which lane i names the i-th. Those that are not `used`, and the
// columns from `columns` on, become zeros.
template <class Tile, int kCount>
KC_DEVICE void gather_nvfp4_rows(uint32_t target, Nvfp4Row row, bool used, int columns,
                                 bool narrow) {
  const int lane = lane_index();
  const char* values = used ? reinterpret_cast<const char*>(row.values) : nullptr;
#pragma unroll
  for (int pass = 0; pass < kCount * Tile::kChunks / 32; ++pass) {
    const int index = (32 * pass + lane) / Tile::kChunks,
              chunk = (32 * pass + lane) % Tile::kChunks;
    const char* source = shuffle_pointer(values, index);
    const uint32_t to = target + index * Tile::kRowBytes + 16 * chunk;
    const bool valid = source && 32 * chunk < columns;
    if (__builtin_expect(narrow, 0)) {
#pragma unroll 1
      for (int byte = 0; byte < 16; byte += 4)
        copy_async<4>(to + byte, source + 16 * chunk + byte, valid);
    } else {
      // The rest of the line may belong to other heads, which are read much later.
      copy_first_bytes<16>(to, source + 16 * chunk, valid ? 16 : 0);
    }
  }
  if (lane >= kCount) return;
  const uint32_t scales = target + lane * Tile::kRowBytes + Tile::kScalesAt;
  // Each copy is a request for every row, so one is better than two.
  if (Tile::kChunks == 4 && columns == 128 && !narrow)
    return copy_async<8>(scales, row.scales, used);
#pragma unroll 1
  for (int word = 0; word < Tile::kChunks / 2; ++word) {
    copy_async<4>(scales + 4 * word, row.scales + 4 * word, used && 64 * word < columns);
  }
}

// A widened value is this much too small, which lets one exact product apply its scale.
inline constexpr float kNvfp4Unit = 128.0f;

KC_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The scales in the two low bytes, as widen_nvfp4() takes them.
KC_DEVICE uint32_t widen_scales(uint32_t two) {
  return multiply_pairs(byte_pair_to_fp16<E4M3, 0>(two), 0x58005800u);  // by 2^7
}

// Values j and j + 4 of eight. Their bits go to an FP16's sign and the low end of its exponent,
// which makes them 2^-14 of themselves, subnormals included. Values j and j + 2 share that step.
KC_DEVICE uint32_t widen_nvfp4(uint32_t eight, int j, uint32_t scales) {
  const uint32_t signs = j % 2 ? eight : eight << 4, rest = j % 2 ? eight >> 3 : eight << 1;
  // The bits between a sign and its exponent are cleared with the neighbouring byte.
  uint32_t bytes;
  asm("lop3.b32 %0, %1, %2, 0x80808080, 0xe4;" : "=r"(bytes) : "r"(signs), "r"(rest));
  return multiply_pairs((j < 2 ? bytes << 8 : bytes) & 0x8e008e00u, scales);
}

}  // namespace kernelcut::cuda
