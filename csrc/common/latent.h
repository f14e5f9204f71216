// Multi-head latent attention, where V is also a part of K.
#pragma once

#include <type_traits>

#include "common/scaled_row.h"
#include "common/sequence.h"

namespace kernelcut {

// kPlain unless a slot of some declared row has so many bytes.
inline RowFormat format_of_slots(int64_t bytes) {
  for (const RowFormat format : kRowFormats) {
    if (layout_of(format).slot_bytes() == bytes) return format;
  }
  return RowFormat::kPlain;
}

// For a call whose rows are not kPlain, and have this layout.
KC_INLINE StoredRow stored_row(const AttentionParams& p, const RowLayout& layout, KeyPlace at,
                               int kv_head) {
  return {layout, p.v.row<char>(at.page, at.slot, kv_head), at.slot, p.page_size};
}

// The sparse kernel of these dtypes also serves the rows that hold their own descales.
template <class Q, class KV>
inline constexpr bool kMeetScaledRows = std::is_same_v<Q, BF16> && std::is_same_v<KV, E4M3>;

// Whether a call may hold more tiles of 64 rows by 64 keys than an int counts, with three to spare
// for each 64 rows.
inline bool is_vast(const AttentionParams& p) {
  const double keys = p.indices.data  ? p.indices.count
                      : p.block_table ? double(p.table_width) * p.page_size
                                      : p.page_size;
  return double(p.total_q) * ((p.heads + 63) / 64) * (keys / 64 + 3) >= kUnbounded;
}

// The two terms of a score: q_main.k_main + q_rest.k_rest, each under its own descale of K.
struct ScoreTerms {
  TensorView q_main, k_main, q_rest, k_rest;
  int main_dims, rest_dims;
  HeadScalars main_descale, rest_descale;
};

template <class T>
TensorView from_column(TensorView tensor, int column) {
  tensor.data = static_cast<T*>(tensor.data) + column;
  return tensor;
}

// q.k, cut after `main_dims` columns.
template <class Q, class KV>
ScoreTerms cut_terms(const AttentionParams& p, int main_dims) {
  return {p.q,
          p.k,
          from_column<Q>(p.q, main_dims),
          from_column<KV>(p.k, main_dims),
          main_dims,
          p.head_dim_qk - main_dims,
          p.k_descale,
          p.k_descale};
}

// kInKeys and kScored in one shape, where k_main is V.
template <class Q, class KV>
ScoreTerms latent_terms(const AttentionParams& p) {
  if (p.value_form == ValueForm::kInKeys) return cut_terms<Q, KV>(p, p.head_dim_v);
  return {p.q_v, p.v, p.q, p.k, p.head_dim_v, p.head_dim_qk, p.v_descale, p.k_descale};
}

}  // namespace kernelcut
