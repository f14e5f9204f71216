// The validated arguments of a write to, or a gather from, an FP8 cache that holds its own
// descales.
#pragma once

#include "common/cache_params.h"
#include "common/sequence.h"

namespace kernelcut {

// ScaledRows, ExponentRows and the indexer's pages, in one description. A token has FP8 values in
// groups that share a descale, and then BF16 values. Offsets and strides count bytes, and all are
// multiples of 4.
struct ScaledPages {
  char* data;
  int64_t page_stride, row_stride;
  int64_t descales_at, descale_stride;  // from the start of a page
  int pages, page_size;
  int fp8_dims, group_dims;  // the latter is 32, 64 or 128
  int rope_dims, rope_at;
  bool exponents;  // a descale is the exponent byte of a float, and not a whole one

  KC_INLINE int dims() const { return fp8_dims + rope_dims; }

  KC_INLINE char* element(KeyPlace at, int column) const {
    const int byte = column < fp8_dims ? column : rope_at + 2 * (column - fp8_dims);
    return data + at.page * page_stride + at.slot * row_stride + byte;
  }

  KC_INLINE char* descale(KeyPlace at, int column) const {
    const int byte = column / group_dims * (exponents ? 1 : 4);
    return data + at.page * page_stride + descales_at + at.slot * descale_stride + byte;
  }
};

struct ScaledWrite {
  TensorView values, rope;  // [tokens, 1, dims]
  DType type;
  float least_maximum;  // of a group
  bool powers_of_two;   // descales are rounded up to these
};

struct StridedInts {
  const int32_t* data;
  int64_t stride;

  KC_INLINE int at(int index, int absent = 0) const { return data ? data[index * stride] : absent; }
};

// With `offsets`, the sequences lie end to end in `out`, from their `first_keys` on. Otherwise each
// has `width` rows of its own, for the last `counts` of its `lengths` keys.
struct ScaledGather {
  TensorView out;       // [sequences or 1, rows, 1, dims], with strides in bytes
  TensorView descales;  // if set, nothing is descaled: `out` is FP8, and these go beside it
  const int32_t* block_table;
  int64_t table_stride;
  int table_width, batch, width;
  StridedInts offsets, first_keys, lengths, counts;
  bool has_last_offset;  // else the last sequence fills the rest of `out`
};

struct ScaledCacheParams {
  ScaledPages cache;
  int tokens;  // to write, or rows to gather; at least 1
  bool gathers;
  ScaledWrite write;  // its slots are those of the CacheParams
  ScaledGather gather;
};

}  // namespace kernelcut
