// Whether tensors share memory. The answers are exact, so views that interleave are apart.
#pragma once

#include "binding/tensor.h"

namespace kernelcut {

// False if either is absent or empty.
bool overlap(const Tensor& a, const Tensor& b);

// Whether two of its elements are one, as in an expanded tensor.
bool overlaps_itself(const Tensor& tensor);

inline void require_apart(const Tensor& written, const Tensor& other) {
  if (overlap(written, other)) reject(written, "not share memory with ", other.name);
}

inline void require_separate_rows(const Tensor& written) {
  if (overlaps_itself(written)) reject(written, "not have rows that share memory");
}

}  // namespace kernelcut
