// The validated arguments of one write to a paged KV cache, as every backend receives them.
#pragma once

#include "common/elements.h"
#include "common/slots.h"

namespace kernelcut {

// The keys, or the values.
struct CacheWrite {
  TensorView source;        // [tokens, heads, head_dim]
  TensorView cache;         // [pages, page_size, heads, head_dim]
  HeadScalars scale;        // [tokens, heads]; absent unless the write quantises
  int head_dim;             // 0 when there is nothing to write
  TensorView found_scales;  // fp32 [pages, page_size, heads], to write in place of reading `scale`
};

struct CacheWriteParams : Slots {
  CacheWrite k, v;
  DType source_type, cache_type;  // an FP8 source has the cache's type
  int heads;                      // at least 1
  bool wide_packets;              // every row is made of aligned packets of kPacketWidth

  // Whether common/quantise_token.h writes it, and not common/cache_token.h.
  KC_INLINE bool quantises_rows() const {
    return k.found_scales.data || v.found_scales.data ||
           (source_type != cache_type && is_quantised(cache_type) && !is_fp8(cache_type));
  }
};

}  // namespace kernelcut
