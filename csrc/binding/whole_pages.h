// For the caches whose pages end in their rows' scales. A slice of such a page has neither the
// right rows nor their scales.
#pragma once

#include "binding/torch_bridge.h"

namespace kernelcut {

// Refuses a view that leaves out some of the tokens or heads, `dim`, of its base's pages. Its
// strides alone would pass for those of smaller pages with padding.
inline void require_whole_pages(const Tensor& cache, int dim = 1) {
  const auto* strides = cache.view.strides;
  int64_t page_bytes = 1;
  for (int inner = 1; inner < cache.dims(); ++inner) page_bytes *= cache.size(inner);
  if (cache.empty() || strides[0] <= page_bytes) return;
  const py::object viewed = handle_of(cache).attr("_base");
  if (viewed.is_none()) return;

  const Tensor base = Torch::get().borrow(cache.name, viewed);
  const auto size_at = [&](int64_t stride) {
    int64_t size = 0;
    for (int each = 0; each < base.dims(); ++each) {
      if (base.view.strides[each] == stride && base.size(each) > size) size = base.size(each);
    }
    return size;
  };
  if (size_at(1) != cache.size(-1) || !size_at(strides[0])) return;
  // A dim of one element may have the stride of another.
  const int other = 3 - dim;
  const bool is_shared = cache.dims() == 4 && strides[other] == strides[dim];
  const int64_t seen = cache.size(dim) * (is_shared ? cache.size(other) : 1);
  if (seen == 1 && base.dims() > cache.dims()) return;
  if (strides[dim] < strides[0] && size_at(strides[dim]) > seen) {
    reject(cache, "have whole pages, since their scales follow their last row, and not a slice of ",
           "the ", size_at(strides[dim]), dim == 1 ? " tokens" : " heads", " of each");
  }
}

}  // namespace kernelcut
