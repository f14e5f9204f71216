// From the arguments of an attention call to the parameters that kernels may trust.
#pragma once

#include "attention_call.h"
#include "binding/nvfp4_cache.h"
#include "common/latent.h"

namespace kernelcut {

inline constexpr DLDataType kInt32{kDLInt, 32, 1};

inline RowFormat row_format(const AttentionArguments& a) {
  const bool may_have_one = a.indices && is_quantised(a.k) && a.k.dims();
  return may_have_one ? format_of_slots(a.k.size(-1)) : RowFormat::kPlain;
}

// Whether k and v are both a cache whose rows hold their own descales.
inline bool holds_descales(const AttentionArguments& a) {
  return row_format(a) != RowFormat::kPlain;
}

inline bool holds_nvfp4(const AttentionArguments& a) {
  return is_bytes(a.k) && a.k.dims() == 4 && a.q.dims() == 3 && !holds_descales(a) &&
         a.k.size(3) * kNvfp4Block == a.q.size(2) * kNvfp4BlockBytes;
}

inline const int32_t* indices_of(const Tensor& tensor, const Tensor& q) {
  if (!(tensor.view.dtype == kInt32)) reject<TypeError>(tensor, "be torch.int32");
  require_same_device(tensor, q);
  require_dense_rows(tensor);
  return static_cast<const int32_t*>(tensor.data());
}

// Checks everything but `out` and the dtypes of q and k, which belong to dispatch.
AttentionParams check_inputs(const AttentionArguments& arguments);

// The last part of check_inputs() that needs no values.
void check_masks(const AttentionArguments& arguments, AttentionParams& p);

// Gives `p` the call's plan, unless it can be of no use.
void take_plan(const AttentionArguments& arguments, AttentionParams& p);

// The part of check_metadata() that reads the plan, given lengths and pages that the host can read.
void check_plan(const AttentionArguments& arguments, const AttentionParams& on_host);

// The part of check_inputs() that reads tensors, where checks_metadata() allows it.
void check_metadata(const AttentionArguments& arguments, AttentionParams p);

TensorView check_output(const AttentionArguments& arguments, const AttentionParams& p);

// Points `dense`, whose format is set, at a mask whose shape has been checked.
void read_dense_mask(const Tensor& mask, DenseMask& dense);

namespace attention {

// `before_launch`, unless it is None, is called once nothing can refuse the call any more.
py::object attend(py::handle router, const AttentionArguments& a, py::handle before_launch);

}  // namespace attention
}  // namespace kernelcut
