// The validated arguments of one merge of attention states, as every backend receives them.
#pragma once

#include "common/elements.h"
#include "common/launch.h"

namespace kernelcut {

// A stack of states, one to a "page".
struct StateStack {
  TensorView out;  // [states, tokens, heads, head_dim]
  TensorView lse;  // [states, tokens, heads] of float
};

struct MergeParams {
  // State 0 stands apart, so that two states can come from two tensors.
  StateStack first, rest;
  // It may be one of the inputs, element for element. Its LSE's data may be null.
  StateStack merged;
  DType input_type, merged_type;  // they differ only if the merged one is FP8
  const float* merged_scale;      // divides an FP8 result; null for the others

  int states, tokens, heads, head_dim;  // all but `states` are at least 1
  int tokens_with_first;                // later tokens take state 0 for empty
  // Below 0 for a merge. Otherwise the result is this state's term of the merged sum, the others'
  // outputs are never read, and an LSE of NaN marks an empty state.
  int sole_term;
  bool lse_base2;
  bool wide_packets;  // every row is made of aligned packets of kPacketWidth
};

}  // namespace kernelcut
