// From the arguments of an attention call to the parameters that kernels may trust.
#pragma once

#include "binding/tensor.h"
#include "common/attention_params.h"

namespace kernelcut {

struct AttentionArguments {
  Tensor q, k, v, q_v, out;
  Tensor indices;  // makes the call sparse, and cu_seqlens_q optional
  Tensor cu_seqlens_q, cu_seqlens_k, seqused_k, block_table;
  Tensor q_descale, k_descale, v_descale;  // left out unless the operand is FP8
  Tensor alibi_slopes, sinks;

  bool scaled_rows;  // k and v are both a cache of ScaledRows
  bool default_scale;
  double softmax_scale, softcap;
  bool causal, lse_base2;
  int64_t window_left, window_right, num_splits;
};

inline bool is_fp8(const Tensor& tensor) { return tensor.view.dtype.bits == 8; }

// Checks everything but `out` and the dtypes of q and k, which belong to dispatch.
AttentionParams check_inputs(const AttentionArguments& arguments);

// The part of check_inputs() that reads tensors, where checks_metadata() allows it.
void check_metadata(const AttentionArguments& arguments, AttentionParams p);

TensorView check_output(const AttentionArguments& arguments, const AttentionParams& p);

}  // namespace kernelcut
