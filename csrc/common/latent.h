// Multi-head latent attention, where V is also a part of K.
#pragma once

#include <type_traits>

#include "common/sequence.h"

namespace kernelcut {

// A cache row that carries its own descales, one for each group of the latent dims.
struct ScaledRow {
  static constexpr int kLatentDims = kernelcut::kLatentDims, kRopeDims = kernelcut::kRopeDims;
  static constexpr int kGroupDims = 128;

  E4M3 latent[kLatentDims];
  float descales[kLatentDims / kGroupDims];
  BF16 rope[kRopeDims];
};

// A cache row that is both the key and the value. Its descales are powers of two, whose exponents
// follow the last row of its page.
struct ExponentRow {
  static constexpr int kDims = kLatentDims, kFp8Dims = kDims - kRopeDims, kGroupDims = 64;
  static constexpr int kExponentBytes = 8;  // one for each group, and a spare one

  E4M3 latent[kFp8Dims];
  BF16 rope[kRopeDims];

  KC_INLINE static const uint8_t* exponents(const AttentionParams& p, KeyPlace at) {
    return p.k.row<const uint8_t>(at.page, p.page_size, 0) + int64_t{at.slot} * kExponentBytes;
  }

  KC_INLINE static float descale(uint8_t exponent) { return float_from_bits(exponent << 23); }
};

inline constexpr int kExponentSlotBytes = sizeof(ExponentRow) + ExponentRow::kExponentBytes;

enum class RowFormat { kPlain, kScaled, kExponents };

// The sparse kernel of these dtypes also serves caches of ScaledRows and of ExponentRows.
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
