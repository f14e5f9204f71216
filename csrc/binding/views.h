// From tensors to the views that kernels receive.
#pragma once

#include "binding/tensor.h"
#include "common/attention_params.h"

namespace kernelcut {

inline int checked_size(const Tensor& tensor, int dim) {
  if (tensor.size(dim) >= kUnbounded) reject(tensor, "have sizes below ", kUnbounded);
  return static_cast<int>(tensor.size(dim));
}

// Takes [tokens, heads, dim], or [pages, tokens, heads, dim].
inline TensorView view_of(const Tensor& tensor) {
  return {tensor.data(), tensor.dims() == 4 ? tensor.stride(0) : 0, tensor.stride(-3),
          tensor.stride(-2)};
}

inline HeadScalars::Format scalar_format(const Tensor& tensor) {
  if (tensor.view.dtype == DLDataType{kDLFloat, 32, 1}) return HeadScalars::Format::kFP32;
  if (tensor.view.dtype == DLDataType{kDLFloat, 16, 1}) return HeadScalars::Format::kFP16;
  if (tensor.view.dtype == DLDataType{kDLBfloat, 16, 1}) return HeadScalars::Format::kBF16;
  reject<TypeError>(tensor, "be torch.float32, torch.float16 or torch.bfloat16");
}

// Takes whatever broadcasts to [batch, heads], as it is stored.
inline HeadScalars scalars_of(const Tensor& tensor, const Tensor& leader, int batch, int heads) {
  if (!tensor) return {};
  HeadScalars scalars{tensor.data(), 0, 0, scalar_format(tensor)};
  require_same_device(tensor, leader);
  const auto broadcasts = [&](int dim, int size) {
    return tensor.dims() < -dim || tensor.size(dim) == 1 || tensor.size(dim) == size;
  };
  if (tensor.dims() > 2 || !broadcasts(-1, heads) || !broadcasts(-2, batch)) {
    reject(tensor, "be a scalar, or have shape [", heads, "] or [", batch, ", ", heads, "]");
  }
  if (tensor.dims() >= 1) scalars.head_stride = tensor.stride(-1);
  if (tensor.dims() == 2) scalars.batch_stride = tensor.stride(0);
  return scalars;
}

// Takes the shape of a cache less its last dim, which is [1, tokens, heads] for packed keys.
inline TokenScalars token_scalars_of(const Tensor& tensor, const Tensor& leader, int pages,
                                     int page_size, int heads) {
  const HeadScalars::Format format = scalar_format(tensor);
  require_same_device(tensor, leader);
  if (tensor.size(0) != pages || tensor.size(1) != page_size || tensor.size(2) != heads) {
    reject(tensor, "have shape [", pages, ", ", page_size, ", ", heads,
           "] to hold a scale for each token and head");
  }
  return {{tensor.data(), tensor.stride(1), tensor.stride(2), format}, tensor.stride(0)};
}

}  // namespace kernelcut
