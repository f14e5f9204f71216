// From the arguments of an attention call to the parameters that kernels may trust.
#pragma once

#include "attention_call.h"
#include "common/latent.h"

namespace kernelcut {

// Whether k and v are both a cache of ScaledRows or of ExponentRows.
inline bool holds_descales(const AttentionArguments& a) {
  return a.indices && is_quantised(a.k) && a.k.dims() &&
         (a.k.size(-1) == sizeof(ScaledRow) || a.k.size(-1) == kExponentSlotBytes);
}

// Checks everything but `out` and the dtypes of q and k, which belong to dispatch.
AttentionParams check_inputs(const AttentionArguments& arguments);

// The part of check_inputs() that reads tensors, where checks_metadata() allows it.
void check_metadata(const AttentionArguments& arguments, AttentionParams p);

TensorView check_output(const AttentionArguments& arguments, const AttentionParams& p);

}  // namespace kernelcut
