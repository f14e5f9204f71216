// Asks for rows a few at a time from inside the arithmetic, so that memory is never idle.
#pragma once

#include "common/dtypes.h"

namespace kernelcut::cpu {

class Prefetcher {
 public:
  Prefetcher(const char* data, const int64_t* rows, int count, int dim, int element_bytes)
      : data_(data),
        row_(rows),
        end_(rows + count),
        element_bytes_(element_bytes),
        row_bytes_(dim * element_bytes) {}

  void cancel() { end_ = row_; }

  KC_INLINE void fetch_row() {
    if (row_ == end_) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data_ + *row_++ * element_bytes_);
    for (uintptr_t line = start / kLine * kLine; line < start + row_bytes_; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
  }

 private:
  static constexpr int kLine = 64;

  const char* data_;
  const int64_t *row_, *end_;
  int element_bytes_, row_bytes_;
};

}  // namespace kernelcut::cpu
