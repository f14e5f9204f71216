// Where the parts of a cache row that holds its own descales are. codegen/families/rows.py declares
// the layouts, and says what these fields mean.
#pragma once

#include <cstdint>

#include "common/inline.h"

namespace kernelcut {

inline constexpr int kLeastGroupDims = 32;

// Sizes and offsets count bytes, and all are multiples of 4.
struct RowLayout {
  int fp8_dims, group_dims, rope_dims;
  bool exponents, descales_apart;
  float least_maximum;

  KC_INLINE constexpr int dims() const { return fp8_dims + rope_dims; }
  // Groups have 32, 64 or 128 dims, so no division is needed.
  KC_INLINE constexpr int group_of(int dim) const { return dim >> (5 + group_dims / 64); }
  KC_INLINE constexpr bool starts_group(int dim) const { return (dim & (group_dims - 1)) == 0; }
  KC_INLINE constexpr int groups() const { return group_of(fp8_dims); }
  KC_INLINE constexpr int descale_bytes() const {
    return 4 * (exponents ? (groups() + 3) / 4 : groups());
  }
  KC_INLINE constexpr int rope_at() const {
    return fp8_dims + (descales_apart ? 0 : descale_bytes());
  }
  KC_INLINE constexpr int row_bytes() const { return rope_at() + 2 * rope_dims; }
  KC_INLINE constexpr int slot_bytes() const { return fp8_dims + descale_bytes() + 2 * rope_dims; }

  // From the start of a slot's row to its descales.
  KC_INLINE constexpr int64_t to_descales(int slot, int page_size) const {
    if (!descales_apart) return fp8_dims;
    return int64_t{page_size - slot} * row_bytes() + int64_t{slot} * descale_bytes();
  }
};

}  // namespace kernelcut
