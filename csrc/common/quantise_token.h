// Writes one token to a cache whose scales the write works out, or that is int8 or NVFP4.
#pragma once

#include "common/cache_write_params.h"
#include "common/nvfp4.h"

namespace kernelcut {

KC_INLINE float source_at(const CacheWriteParams& p, const CacheWrite& write, Place from,
                          int column) {
  from.column = column;
  return load_floats<1>(write.source, p.source_type, from).at[0];
}

// NaN counts for nothing.
KC_INLINE float larger_size(float largest, float value) {
  const float size = value < 0 ? -value : value;
  return size > largest ? size : largest;
}

// Takes a row's largest value to that of the cache's dtype. A row of zeros gets a tiny one.
KC_INLINE float found_scale(const CacheWriteParams& p, const CacheWrite& write, Place from) {
  float largest = 0;
  for (from.column = 0; p.wide_packets && from.column < write.head_dim;
       from.column += kPacketWidth) {
    for (const float value : load_floats<kPacketWidth>(write.source, p.source_type, from).at) {
      largest = larger_size(largest, value);
    }
  }
  for (int d = from.column; d < write.head_dim; ++d)
    largest = larger_size(largest, source_at(p, write, from, d));
  return larger_size(0x1p-126f, largest / largest_of(p.cache_type));
}

// The dims from `from.column` up to `end`.
KC_INLINE void quantise_bytes(const CacheWriteParams& p, const CacheWrite& write, Place from,
                              Place to, int end) {
  const bool finds = write.found_scales.data;
  const float scale =
      finds ? found_scale(p, write, from) : write.scale.at(from.token, from.head, 1);
  if (finds && from.column == 0) *write.found_scales.row<float>(to.page, to.token, to.head) = scale;
  uint8_t* const row = write.cache.row<uint8_t>(to.page, to.token, to.head);
  for (int d = from.column; d < end; ++d) {
    const float value = source_at(p, write, from, d) / scale;
    row[d] = p.cache_type == DType::kINT8   ? from_float(INT8{}, value).bits
             : p.cache_type == DType::kE4M3 ? from_float(E4M3{}, value).bits
                                            : from_float(E5M2{}, value).bits;
  }
}

// The nearest multiple of `unit` that E2M1 has, and the even code of a tie.
KC_INLINE uint32_t nearest_e2m1(float value, float unit) {
  const float size = value < 0 ? -value : value;
  const uint32_t code = (size > 0.25f * unit) + (size >= 0.75f * unit) + (size > 1.25f * unit) +
                        (size >= 1.75f * unit) + (size > 2.5f * unit) + (size >= 3.5f * unit) +
                        (size > 5.0f * unit);
  return (unit > 0 ? code : 0) | (value < 0) << 3;
}

// A block that holds NaN gets that for its scale.
KC_INLINE void quantise_nvfp4(const CacheWriteParams& p, const CacheWrite& write, Place from,
                              Place to, int end) {
  const float scale = write.scale.at(from.token, from.head, 1);
  const Nvfp4Row row(write.cache, p.page_size * p.heads, write.head_dim, to.page, to.token,
                     to.head);
  const auto scaled = [&](int d) { return source_at(p, write, from, d) / scale; };
  for (int first = from.column; first < end; first += kNvfp4Block) {
    float largest = 0;
    KC_ROLLED
    for (int d = first; d < first + kNvfp4Block; ++d) {
      const float value = scaled(d);
      largest = value == value ? larger_size(largest, value) : value;
    }
    const E4M3 unit = from_float(E4M3{}, largest / largest_of(DType::kNVFP4));
    row.scales[first / kNvfp4Block] = unit;
    KC_ROLLED
    for (int d = first; d < first + kNvfp4Block; d += 2) {
      row.values[d / 2].bits = nearest_e2m1(scaled(d), to_float(unit)) |
                               nearest_e2m1(scaled(d + 1), to_float(unit)) << 4;
    }
  }
}

// Writes the token's pieces `worker`, `worker + workers` and so on. A lone worker takes whole rows.
KC_INLINE void quantise_token(const CacheWriteParams& p, int token, int worker, int workers) {
  const int64_t slot = p.slot(token);
  if (!p.holds(slot)) return;
  const int page = slot / p.page_size, position = slot % p.page_size;
  KC_ROLLED
  for (int side = 0; side < 2; ++side) {
    const CacheWrite& write = side ? p.v : p.k;
    if (write.head_dim == 0) continue;
    const int dims = workers > 1 ? kNvfp4Block : write.head_dim;
    const int in_head = (write.head_dim + dims - 1) / dims;
    for (int piece = worker; piece < in_head * p.heads; piece += workers) {
      const int head = piece / in_head, first = piece % in_head * dims;
      const int end = first + dims < write.head_dim ? first + dims : write.head_dim;
      const Place from = {0, token, head, first}, to = {page, position, head, first};
      if (p.cache_type == DType::kNVFP4) {
        quantise_nvfp4(p, write, from, to, end);
      } else {
        quantise_bytes(p, write, from, to, end);
      }
    }
  }
}

}  // namespace kernelcut
