// The validated arguments of a write to, and of a gather from, an FP8 cache that holds its own
// descales.
#pragma once

#include "common/elements.h"
#include "common/scaled_row.h"
#include "common/sequence.h"
#include "common/slots.h"

namespace kernelcut {

struct ScaledPages {
  RowLayout layout;
  char* data;
  int64_t page_stride, row_stride;  // in bytes, and multiples of 4
  int pages, page_size;

  KC_INLINE StoredRow row(KeyPlace at) const {
    return {layout, data + at.page * page_stride + at.slot * row_stride, at.slot, page_size};
  }
};

struct ScaledWriteParams : Slots {
  ScaledPages cache;
  TensorView values, rope;  // [tokens, 1, dims]; a rope with no data is zeros
  DType type;
  bool powers_of_two;  // descales are rounded up to these
};

struct StridedInts {
  const int32_t* data;
  int64_t stride;

  KC_INLINE int at(int index, int absent = 0) const { return data ? data[index * stride] : absent; }
};

// With `offsets`, the sequences lie end to end in `out`, from their `first_keys` on. Otherwise each
// has `width` rows of its own, for the last `counts` of its `lengths` keys.
struct ScaledGatherParams {
  ScaledPages cache;
  int rows, dims;       // of `out`, which may leave the rope out
  TensorView out;       // [sequences or 1, rows, 1, dims], with strides in bytes
  TensorView descales;  // if set, nothing is descaled: `out` is FP8, and these go beside it
  const int32_t* block_table;
  int64_t table_stride;
  int table_width, batch, width;
  StridedInts offsets, first_keys, lengths, counts;
  bool has_last_offset;  // else the last sequence fills the rest of `out`
};

}  // namespace kernelcut
