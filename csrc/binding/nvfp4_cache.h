// Checks a tensor that holds an NVFP4 cache: see common/nvfp4.h.
#pragma once

#include "binding/views.h"
#include "binding/whole_pages.h"
#include "common/nvfp4.h"

namespace kernelcut {

// A block takes this many bytes, with its scale.
inline constexpr int kNvfp4BlockBytes = kNvfp4Block / 2 + 1;

inline bool is_bytes(const Tensor& tensor) {
  return tensor.view.dtype == DLDataType{kDLUInt, 8, 1};
}

inline int nvfp4_head_dim(const Tensor& cache) {
  if (cache.dims() != 4 || cache.size(3) == 0 || cache.size(3) % kNvfp4BlockBytes != 0) {
    reject(cache, "have shape [pages, page size, KV heads, 9 / 16 of the head dim] to hold NVFP4");
  }
  return checked_size(cache, 3) / kNvfp4BlockBytes * kNvfp4Block;
}

inline TensorView nvfp4_view(const Tensor& cache) {
  if (cache.empty()) return {};
  const int64_t tokens = cache.size(1), heads = cache.size(2), row = cache.size(3);
  const auto has_steps = [&](int64_t token, int64_t head) {
    return (tokens == 1 || cache.stride(1) == token) && (heads == 1 || cache.stride(2) == head);
  };
  if (cache.stride(3) != 1 || !(has_steps(heads * row, row) || has_steps(row, tokens * row))) {
    reject(cache, "have pages with no gaps, token-major or head-major, to hold NVFP4");
  }
  if (!cache.on_cpu() && (reinterpret_cast<uintptr_t>(cache.data()) | cache.stride(0)) % 4 != 0) {
    reject(cache, "have pages that start at multiples of 4 bytes on a GPU");
  }
  const auto of_values = [](int64_t step) { return step / kNvfp4BlockBytes * (kNvfp4Block / 2); };
  return {cache.data(), cache.stride(0), of_values(cache.stride(1)), of_values(cache.stride(2))};
}

// vLLM keeps V as the later heads of K's pages, and a graph writes one of the two at a time.
inline void require_whole_nvfp4_pages(const Tensor& k, const Tensor& v) {
  const int64_t k_bytes = k.size(1) * k.size(2) * k.size(3);
  const bool may_be_halves = !v || v.data() == static_cast<char*>(k.data()) + k_bytes;
  require_whole_pages(k, may_be_halves);
  if (v) require_whole_pages(v, may_be_halves);
}

}  // namespace kernelcut
