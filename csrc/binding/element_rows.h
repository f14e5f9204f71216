// Checks for the ops that take rows of any length and element type.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "binding/overlap.h"
#include "binding/torch_bridge.h"
#include "binding/views.h"
#include "common/elements.h"

namespace kernelcut {

inline DType element_type(const Tensor& tensor) { return Torch::get().dtype_of(tensor); }

inline bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), tensor.view.shape,
                    tensor.view.shape + tensor.dims());
}

inline void require_same_dtype(const Tensor& tensor, const Tensor& leader) {
  if (!(tensor.view.dtype == leader.view.dtype)) {
    reject<TypeError>(tensor, "have the dtype of ", leader.name, " (", leader, ")");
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
