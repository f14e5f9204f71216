// For the caches whose pages end in their rows' scales. A slice of such a page has neither the
// right rows nor their scales, and its strides would pass for those of smaller pages with padding.
// So it is known by the tensor that it views, or by the pages that were last written to its
// storage.
#pragma once

#include "binding/torch_bridge.h"

namespace kernelcut {

// Torch keeps no base for the views of an inference tensor, nor for a view as another dtype.
inline constexpr const char* kWrittenPages = "_kernelcut_written_pages";

inline bool has_gaps_between_pages(const Tensor& cache) {
  int64_t page_bytes = 1;
  for (int inner = 1; inner < cache.dims(); ++inner) page_bytes *= cache.size(inner);
  return cache.view.strides[0] > page_bytes;
}

inline py::object storage_of(const Tensor& cache) {
  return handle_of(cache).attr("untyped_storage")();
}

// The bytes from one page to the next, and those of a row.
inline py::object page_steps(const Tensor& cache) {
  return py::make_tuple(cache.view.strides[0], cache.size(-1));
}

inline void note_written_pages(const Tensor& cache) {
  if (!has_gaps_between_pages(cache))
    py::setattr(storage_of(cache), kWrittenPages, page_steps(cache));
}

// Whether its base has more tokens or heads, `dim`, in each page.
inline bool is_cut_from_base(const Tensor& cache, int dim) {
  const py::object viewed = handle_of(cache).attr("_base");
  if (viewed.is_none()) return false;
  const Tensor base = Torch::get().borrow(cache.name, viewed);
  const auto size_at = [&](int64_t stride) {
    int64_t size = 0;
    for (int each = 0; each < base.dims(); ++each) {
      if (base.view.strides[each] == stride && base.size(each) > size) size = base.size(each);
    }
    return size;
  };
  const auto* strides = cache.view.strides;
  if (size_at(1) != cache.size(-1) || !size_at(strides[0])) return false;
  // A dim of one element may have the stride of another.
  const int other = 3 - dim;
  const bool is_shared = cache.dims() == 4 && strides[other] == strides[dim];
  const int64_t seen = cache.size(dim) * (is_shared ? cache.size(other) : 1);
  if (seen == 1 && base.dims() > cache.dims()) return false;
  return strides[dim] < strides[0] && size_at(strides[dim]) > seen;
}

// With `may_share_heads`, another cache may have the other heads of each page.
inline void require_whole_pages(const Tensor& cache, bool may_share_heads = true) {
  if (cache.empty() || !has_gaps_between_pages(cache)) return;
  if (is_cut_from_base(cache, 1) || (!may_share_heads && is_cut_from_base(cache, 2)) ||
      py::getattr(storage_of(cache), kWrittenPages, py::none()).equal(page_steps(cache))) {
    reject(cache, "have whole pages, and not a slice of each, since a page's scales follow its ",
           "last row");
  }
}

}  // namespace kernelcut
