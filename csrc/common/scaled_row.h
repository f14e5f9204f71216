// One row of a cache that holds its own descales.
#pragma once

#include "common/dtypes.h"
#include "kernelcut_rows.h"

namespace kernelcut {

struct StoredRow {
  char *start, *descales;

  KC_INLINE StoredRow(const RowLayout& layout, char* row, int slot, int page_size)
      : start(row), descales(row + layout.to_descales(slot, page_size)) {}

  KC_INLINE float descale(const RowLayout& layout, int group) const {
    using Word __attribute__((may_alias)) = uint32_t;
    return float_from_bits(layout.exponents ? uint32_t{uint8_t(descales[group])} << 23
                                            : reinterpret_cast<const Word*>(descales)[group]);
  }

  // Where a dim is stored: as an E4M3, or from fp8_dims on as a BF16.
  KC_INLINE char* element(const RowLayout& layout, int dim) const {
    return start + (dim < layout.fp8_dims ? dim : layout.rope_at() + 2 * (dim - layout.fp8_dims));
  }

  KC_INLINE float value(const RowLayout& layout, int dim) const {
    const char* const stored = element(layout, dim);
    if (dim >= layout.fp8_dims) return to_float(*reinterpret_cast<const BF16*>(stored));
    return to_float(E4M3{uint8_t(*stored)}) * descale(layout, layout.group_of(dim));
  }
};

}  // namespace kernelcut
