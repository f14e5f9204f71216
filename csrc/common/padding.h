// The rows of q that belong to no sequence, as in a padded graph. No kernel attends for them.
#pragma once

#include "common/sequence.h"

namespace kernelcut {

KC_INLINE bool has_padding(const AttentionParams& p) {
  return p.cu_seqlens_q && (p.cu_seqlens_q[0] != 0) | (p.cu_seqlens_q[p.batch] != p.total_q);
}

// Gives those rows an LSE of -inf, and zeros in an output that the call made. Each row falls to
// one of `workers`. On a GPU, one kernel of each launcher calls it, from all its threads.
KC_INLINE void clear_padding(const AttentionParams& p, int worker, int workers) {
  if (!p.cu_seqlens_q || !(p.lse || p.new_row_bytes)) return;
  const int first = clamp_to(p.cu_seqlens_q[0], 0, p.total_q);
  const int used = clamp_to(p.cu_seqlens_q[p.batch], first, p.total_q) - first;
  for (int64_t index = worker; index < int64_t{p.total_q - used} * p.heads; index += workers) {
    const int64_t row = index < int64_t{first} * p.heads ? index : index + int64_t{used} * p.heads;
    if (p.lse) p.lse[row % p.heads * p.total_q + row / p.heads] = -kInfinity;
    // A new output is dense, and its rows are multiples of 16 bytes.
    uint64_t* const words = static_cast<uint64_t*>(p.out.data) + row * (p.new_row_bytes / 8);
    for (int word = 0; word < p.new_row_bytes / 8; ++word) words[word] = 0;
  }
}

}  // namespace kernelcut
