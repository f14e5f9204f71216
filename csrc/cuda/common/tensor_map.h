// Descriptions of K and V for the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "common/attention_params.h"

namespace kernelcut::sm90 {

// How many keys one TMA box can fetch without crossing a page, or 0 if that is under the 8 rows of
// a swizzle pattern.
int box_keys(const AttentionParams& p, int block_keys);

// Maps K or V as (dim, slot, head, page), in boxes of 128 bytes by `keys`. Returns false if TMA
// cannot address the tensor.
bool encode_tensor_map(CUtensorMap& map, const AttentionParams& p, const TensorView& tensor,
                       int element_bytes, int dims, int keys);

}  // namespace kernelcut::sm90
