// The validated arguments of one write to a paged KV cache, as every backend receives them.
#pragma once

#include "common/elements.h"
#include "common/launch.h"

namespace kernelcut {

// The keys, or the values.
struct CacheWrite {
  TensorView source;        // [tokens, heads, head_dim]
  TensorView cache;         // [pages, page_size, heads, head_dim]
  HeadScalars scale;        // [tokens, heads]; absent unless the write quantises
  int head_dim;             // 0 when there is nothing to write
  TensorView found_scales;  // fp32 [pages, page_size, heads], to write in place of reading `scale`
};

struct AppendParams;
struct ScaledCacheParams;

struct CacheParams {
  CacheWrite k, v;
  DType source_type, cache_type;  // an FP8 source has the cache's type

  const void* slots;  // one for each token: page * page_size + the position in that page
  int64_t slot_stride;
  bool slots_are_int64;  // else int32

  int tokens, heads, pages, page_size;  // all at least 1
  bool wide_packets;                    // every row is made of aligned packets of kPacketWidth

  const AppendParams* append;  // if set, the kernel runs this, and the other members mean nothing
  const ScaledCacheParams* scaled;  // likewise, but a write takes its slots from here

  // Whether common/quantise_token.h writes it, and not common/cache_token.h.
  KC_INLINE bool quantises_rows() const {
    return k.found_scales.data || v.found_scales.data ||
           (source_type != cache_type && is_quantised(cache_type) && !is_fp8(cache_type));
  }

  KC_INLINE int64_t slot(int token) const {
    return slots_are_int64 ? static_cast<const int64_t*>(slots)[token * slot_stride]
                           : static_cast<const int32_t*>(slots)[token * slot_stride];
  }
  KC_INLINE int64_t capacity() const { return int64_t{pages} * page_size; }
  KC_INLINE bool holds(int64_t slot) const { return slot >= 0 && slot < capacity(); }
};

}  // namespace kernelcut
