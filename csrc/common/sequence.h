// Where a sequence's tokens are, and which keys each of its queries sees.
#pragma once

#include "common/attention_params.h"

namespace kernelcut {

KC_INLINE int clamp_to(int value, int low, int high) {
  return value < low ? low : value > high ? high : value;
}

KC_INLINE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

struct KeyRange {
  int begin, end;  // begin <= end

  KC_INLINE bool contains(int key) const { return begin <= key && key < end; }
  KC_INLINE bool covers(int first, int count) const {
    return begin <= first && first + count <= end;
  }
  KC_INLINE bool empty() const { return begin >= end; }
  KC_INLINE int size() const { return end - begin; }
};

KC_INLINE KeyRange intersect(KeyRange a, KeyRange b) {
  const int begin = a.begin > b.begin ? a.begin : b.begin, end = a.end < b.end ? a.end : b.end;
  return {begin, end > begin ? end : begin};
}

// The shortest range that holds the keys of both.
KC_INLINE KeyRange hull(KeyRange a, KeyRange b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {a.begin < b.begin ? a.begin : b.begin, a.end > b.end ? a.end : b.end};
}

struct Sequence {
  int index;
  int q_start, q_len;
  int k_start, k_len;   // k_start is 0 unless the layout is packed
  bool has_bad_length;  // which k_len has clamped

  // Masks align bottom-right: the last query sits at the last key.
  KC_INLINE int position(int query) const { return query + k_len - q_len; }

  // Its keys over all the ranks that share them.
  KC_INLINE int whole_length(const AttentionParams& p) const {
    return p.masks.all_keys ? clamp_to(p.masks.all_keys[index], 0, kUnbounded - 1) : k_len;
  }

  // The queries first..last see no key outside this. Neither end falls from one query to the next.
  KC_INLINE KeyRange visible(const AttentionParams& p, int first, int last) const {
    const int begin = clamp_to(position(first) - p.window_left, 0, k_len);
    return {begin, clamp_to(position(last) + p.window_right + 1, begin, k_len)};
  }

  KC_INLINE KeyRange used_keys(const AttentionParams& p) const { return visible(p, 0, q_len - 1); }

  KC_INLINE bool served_by(const AttentionParams& p) const {
    return p.min_queries <= q_len && q_len <= p.max_queries;
  }
};

// Lengths are clamped to the tensors, because a GPU cannot report bad ones without a sync.
KC_INLINE Sequence load_sequence(const AttentionParams& p, int index) {
  const int q_start = clamp_to(p.cu_seqlens_q[index], 0, p.total_q);
  const int q_len = clamp_to(p.cu_seqlens_q[index + 1], q_start, p.total_q) - q_start;
  if (p.cu_seqlens_k) {
    const int start = p.cu_seqlens_k[index], k_start = clamp_to(start, 0, p.page_size);
    const int end = p.cu_seqlens_k[index + 1], k_end = clamp_to(end, k_start, p.page_size);
    return {index, q_start, q_len, k_start, k_end - k_start, k_start != start || k_end != end};
  }
  const int length = p.seqused_k[index], k_len = clamp_to(length, 0, p.key_capacity);
  return {index, q_start, q_len, 0, k_len, k_len != length};
}

// The page that holds a sequence's keys when there is no block table.
KC_INLINE int own_page(const AttentionParams& p, const Sequence& s) {
  return p.cu_seqlens_k ? 0 : s.index;
}

KC_INLINE uint32_t raw_table_entry(const AttentionParams& p, const Sequence& s, int slot) {
  return p.block_table[s.index * p.table_stride + slot];
}

KC_INLINE int page_in_cache(const AttentionParams& p, uint32_t entry) {
  const uint32_t last = p.pages - 1;
  return entry < last ? entry : last;
}

KC_INLINE int table_page(const AttentionParams& p, const Sequence& s, int slot) {
  return page_in_cache(p, raw_table_entry(p, s, slot));
}

struct KeyPlace {
  int page, slot;
};

KC_INLINE KeyPlace key_place(const AttentionParams& p, const Sequence& s, int key) {
  if (!p.block_table) return {own_page(p, s), s.k_start + key};
  return {table_page(p, s, key / p.page_size), key % p.page_size};
}

template <class T>
KC_INLINE const T* key_row(const AttentionParams& p, const TensorView& kv, const Sequence& s,
                           int key, int kv_head) {
  const KeyPlace place = key_place(p, s, key);
  return kv.row<const T>(place.page, place.slot, kv_head);
}

}  // namespace kernelcut
