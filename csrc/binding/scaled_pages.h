// Checks a tensor that holds an FP8 cache with its own descales.
#pragma once

#include <optional>

#include "binding/dispatch.h"
#include "binding/element_rows.h"
#include "binding/readers.h"
#include "binding/whole_pages.h"
#include "common/latent.h"

namespace kernelcut {

inline void require_words(const Tensor& tensor) {
  require_dense_rows(tensor);
  uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data());
  for (int dim = 0; dim < tensor.dims() - 1; ++dim) {
    bits |= tensor.stride(dim) * (tensor.view.dtype.bits / 8);
  }
  if (bits % 4 && !tensor.empty())
    reject(tensor, "have its start and strides at multiples of 4 bytes");
}

inline void require_bytes(const Tensor& tensor) {
  if (!is_quantised(tensor)) reject<TypeError>(tensor, "be torch.uint8 or torch.float8_e4m3fn");
  require_words(tensor);
}

// The layout that a cache's last dim names, or else the one that the function is best known for.
inline RowLayout layout_in(const Tensor& cache, RowFormat usual) {
  const RowFormat named = cache.dims() > 2 ? format_of_slots(cache.size(-1)) : RowFormat::kPlain;
  return layout_of(named == RowFormat::kPlain ? usual : named);
}

// vLLM's "fp8_ds_mla" always has room for a rope. Its rows of 528 bytes are not those declared.
inline RowLayout layout_with_rope_in(const Tensor& cache) {
  const RowLayout layout = layout_in(cache, RowFormat::kScaled);
  return layout.rope_dims ? layout : layout_of(RowFormat::kScaled);
}

inline std::optional<RowLayout> index_keys_of(int dims, int64_t group) {
  if ((group != 32 && group != 64 && group != 128) || dims == 0 || dims % group) return {};
  RowLayout layout = kIndexKeys;
  layout.fp8_dims = dims, layout.group_dims = group;
  return layout;
}

// Takes [pages, page size, bytes] or [pages, page size, 1, bytes], and with a `block_size`, also
// [pages, bytes of a page or more].
inline ScaledPages scaled_pages(const Tensor& cache, const RowLayout& layout,
                                std::optional<int64_t> block_size = {}) {
  require_bytes(cache);
  if (block_size == 0) fail("block_size must be at least 1; got 0");
  const int slot_bytes = layout.slot_bytes();
  const bool is_flat = cache.dims() == 2 && block_size && cache.size(1) / slot_bytes >= block_size;
  const bool has_slots = cache.dims() == 3 || (cache.dims() == 4 && cache.size(2) == 1);
  if (!is_flat && (!has_slots || cache.size(-1) != slot_bytes || cache.size(1) == 0)) {
    reject(cache, "have shape [pages, page size, ", slot_bytes, "]");
  }
  const int64_t page_size = is_flat ? *block_size : cache.size(1);
  if (block_size && block_size != page_size) {
    fail("block_size must be the page size of ", cache.name, " (", cache, "); got ", *block_size);
  }
  if (page_size >= kUnbounded || checked_size(cache, 0) * page_size >= kUnbounded) {
    reject(cache, "have under ", kUnbounded, " slots");
  }
  int64_t row_stride = is_flat || page_size == 1 || cache.empty() ? slot_bytes : cache.stride(1);
  if (layout.descales_apart) {
    if (row_stride != slot_bytes) reject(cache, "be contiguous within each page");
    if (!is_flat) require_whole_pages(cache);
    row_stride = layout.row_bytes();
  }
  return {layout,     static_cast<char*>(cache.data()), cache.stride(0),
          row_stride, static_cast<int>(cache.size(0)),  static_cast<int>(page_size)};
}

}  // namespace kernelcut
