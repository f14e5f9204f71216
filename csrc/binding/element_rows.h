// Checks for the ops that take rows of any length and element type.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "binding/torch_bridge.h"
#include "binding/views.h"
#include "common/elements.h"

namespace kernelcut {

inline ElementType element_type(const Tensor& tensor) {
  switch (Torch::get().dtype_of(tensor)) {
    case DType::kFP32:
      return ElementType::kFP32;
    case DType::kFP16:
      return ElementType::kFP16;
    case DType::kBF16:
      return ElementType::kBF16;
    case DType::kE4M3:
      return ElementType::kE4M3;
    case DType::kE5M2:
      return ElementType::kE5M2;
    default:
      reject<TypeError>(tensor, "have a 32-, 16- or 8-bit floating-point dtype");
  }
}

inline bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), tensor.view.shape,
                    tensor.view.shape + tensor.dims());
}

inline void require_same_dtype(const Tensor& tensor, const Tensor& leader) {
  if (!(tensor.view.dtype == leader.view.dtype)) {
    reject<TypeError>(tensor, "have the dtype of ", leader.name, " (", leader, ")");
  }
}

// Catches an expanded tensor, whose rows of `row_length` elements would overwrite each other.
inline void require_separate_rows(const Tensor& tensor, int leading_dims, int64_t row_length) {
  for (int dim = 0; dim < leading_dims && !tensor.empty(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) < row_length) {
      reject(tensor, "not have rows that share memory");
    }
  }
}

inline bool suits_wide_packets(const Tensor& tensor) {
  if (!tensor) return true;
  int64_t steps = tensor.size(-1);
  for (int dim = 0; dim < tensor.dims() - 1; ++dim) steps |= tensor.stride(dim);
  const int alignment = packet_alignment(tensor.view.dtype.bits / 8);
  return steps % kPacketWidth == 0 && reinterpret_cast<uintptr_t>(tensor.data()) % alignment == 0;
}

}  // namespace kernelcut
