// The masks of a call other than its window, as every backend receives them. Kernels read them
// through common/mask.h.
#pragma once

#include "common/views.h"

namespace kernelcut {

inline constexpr int kMaxKeyRanges = 4;

// [tokens, heads, width] or [sequences, heads, queries, width], over the last `width` keys of each
// token's sequence.
struct DenseMask {
  enum class Format : int32_t { kBool, kFP32, kFP16, kBF16 };

  const char* data;
  int64_t sequence_stride, token_stride, head_stride;  // in bytes
  int queries;                                         // 0 for a mask by token
  int width;
  Format format;

  KC_INLINE int element_bytes() const {
    return format == Format::kBool ? 1 : format == Format::kFP32 ? 4 : 2;
  }

  // The queries that a sequence has too many share its last row.
  KC_INLINE const char* row(int sequence, int first_token, int query, int head) const {
    const uint32_t last = queries - 1, own = uint32_t(query) < last ? query : last;
    const int token = own + (queries == 0) * first_token;
    return data + sequence * sequence_stride + token * token_stride + head * head_stride;
  }

  // What a column of a row adds to its score.
  KC_INLINE float bias(const char* row, int column) const {
    if (format == Format::kBool) return row[column] ? 0.0f : -kInfinity;
    if (format == Format::kFP32) return reinterpret_cast<const float*>(row)[column];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[column];
    return format == Format::kFP16 ? to_float(FP16{bits}) : to_float(BF16{bits});
  }
};

struct Masks {
  // The call's own. AttentionParams has a window that holds all that these masks leave.
  int window_left, window_right;

  int chunk;                    // 0 for none
  const char* causal_flags;     // one for each sequence, in place of `causal`
  int64_t causal_stride;        // in bytes
  bool causal_flags_are_int32;  // else bool
  // Key j stands at j * world + rank of a sequence that has `all_keys` over all ranks.
  int world, rank;
  const int32_t* all_keys;

  const int32_t* ranges;  // [tokens, range_count, 2]
  int64_t ranges_token_stride, ranges_stride;
  int range_count;
  DenseMask dense;
  HeadScalars slopes;  // ALiBi's, which go with the masks if by_key

  bool by_key;  // whether there is any mask besides the window

  // What RowMask::bias() adds, where it does not just hide keys. A new mask that adds says so here,
  // and every kernel then asks bias() for each score.
  KC_INLINE bool add_to_every_score() const { return slopes.data; }
  KC_INLINE bool add_to_scores() const { return add_to_every_score() || dense.width; }

  KC_INLINE bool differ_by_head() const { return dense.head_stride || slopes.data; }

  KC_INLINE bool is_causal(int sequence) const {
    if (!causal_flags) return false;
    const char* flag = causal_flags + sequence * causal_stride;
    return causal_flags_are_int32 ? *reinterpret_cast<const int32_t*>(flag) != 0 : *flag != 0;
  }

  KC_INLINE int position_of(int key) const { return key * world + rank; }

  // This rank's first key at or after a position.
  KC_INLINE int key_from(int position) const {
    if (position <= rank) return 0;
    return world == 1 ? position : static_cast<uint32_t>(position - rank - 1) / world + 1;
  }
};

}  // namespace kernelcut
