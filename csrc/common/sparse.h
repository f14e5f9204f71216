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

// To a schedule and a softmax, a token is a sequence of one query, whose keys are the columns of
// its indices.
KC_INLINE Sequence token_as_sequence(const AttentionParams& p, int token) {
  const Sequence owner = sequence_of_token(p, token);
  return {owner.index, token, owner.q_len > 0, 0, p.indices.count, owner.has_bad_length};
}

// -1 past the end of the token's indices.
KC_INLINE int key_index(const AttentionParams& p, int token, int kv_head, int column) {
  const KeyIndices& all = p.indices;
  return column < all.count ? all.data[token * all.stride + kv_head * all.head_stride + column]
                            : -1;
}

// Every other index is skipped, as -1 is.
KC_INLINE bool names_key(const Sequence& s, int index) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(s.k_len);
}

// For an index for which names_key() holds.
KC_INLINE KeyPlace indexed_place(const AttentionParams& p, const Sequence& s, int index) {
  if (p.cu_seqlens_q) return key_place(p, s, index);
  return {index / p.page_size, index % p.page_size};
}

}  // namespace kernelcut
