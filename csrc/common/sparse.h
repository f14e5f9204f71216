// Where the keys of a sparse call are.
//
// An index is a position in its token's sequence, under any of the three layouts. Without
// cu_seqlens_q the call is one sequence over the whole cache, and an index is a slot:
// page * page_size + token. A sparse call has no window, softcap or ALiBi.
#pragma once

#include "common/sequence.h"

namespace kernelcut {

// Has no queries for a token that belongs to no sequence, whose rows are left alone.
KC_INLINE Sequence sequence_of_token(const AttentionParams& p, int token) {
  if (!p.cu_seqlens_q) return {0, 0, p.total_q, 0, p.pages * p.page_size};
  int low = 0;
  for (int high = p.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (p.cu_seqlens_q[middle] <= token ? low : high) = middle;
  }
  Sequence s = load_sequence(p, low);
  if (token < s.q_start || token >= s.q_start + s.q_len) s.q_len = 0;
  return s;
}

// -1 past the end of the token's indices.
KC_INLINE int key_index(const AttentionParams& p, int token, int column) {
  return column < p.indices.count ? p.indices.data[token * p.indices.stride + column] : -1;
}

// Every other index is skipped, as -1 is.
KC_INLINE bool names_key(const Sequence& s, int index) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(s.k_len);
}

// The row of an index for which names_key() holds.
template <class T>
KC_INLINE const T* indexed_row(const AttentionParams& p, const TensorView& kv, const Sequence& s,
                               int index, int kv_head) {
  if (p.cu_seqlens_q) return key_row<T>(p, kv, s, index, kv_head);
  return kv.row<const T>(index / p.page_size, index % p.page_size, kv_head);
}

}  // namespace kernelcut
