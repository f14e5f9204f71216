// An NVFP4 cache, in vLLM's layout. A page holds all its rows' values, two E2M1 to a byte with the
// even dim low, and then an E4M3 scale for each 16 of them, in the same order.
//
// A view of such a cache has the strides of its values, in bytes.
#pragma once

#include "common/views.h"

namespace kernelcut {

inline constexpr int kNvfp4Block = 16;

KC_INLINE float e2m1_to_float(uint32_t code) {
  return 0x1p14f * to_float(FP16{static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)});
}

struct Nvfp4Row {
  NVFP4* values;
  E4M3* scales;

  // `page_rows` counts the tokens and heads of a page.
  KC_INLINE Nvfp4Row(const TensorView& cache, int page_rows, int dim, int page, int token,
                     int head) {
    NVFP4* const start = cache.row<NVFP4>(page, 0, 0);
    const int64_t offset = token * cache.token_stride + head * cache.head_stride;
    values = start + offset;
    scales = reinterpret_cast<E4M3*>(start + int64_t{page_rows} * (dim / 2) +
                                     offset / (kNvfp4Block / 2));
  }

  KC_INLINE FP32 operator[](int dim) const {
    return {e2m1_to_float(values[dim / 2].bits >> dim % 2 * 4) *
            to_float(scales[dim / kNvfp4Block])};
  }
};

}  // namespace kernelcut
