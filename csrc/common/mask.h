// Every mask, as kernels see it. They ask three questions, and none names a mask:
//
//   Sequence::visible()  the run of keys outside which some queries see nothing
//   KeySpans             the parts of that run that they see anything of, which alone are loaded
//   RowMask              what one row adds to the score of one key, where -inf hides the key
//
// The last two matter only if p.masks.by_key.
#pragma once

#include "common/sequence.h"

namespace kernelcut {

// One of a query's ranges, in this rank's keys and within `bounds`.
KC_INLINE KeyRange given_range(const AttentionParams& p, const Sequence& s, int query, int index,
                               KeyRange bounds) {
  const Masks& m = p.masks;
  if (!m.ranges) return index == 0 ? bounds : KeyRange{};
  if (index >= m.range_count) return {};
  const int32_t* range =
      m.ranges + (s.q_start + query) * m.ranges_token_stride + index * m.ranges_stride;
  return intersect(bounds, {m.key_from(range[0]), m.key_from(range[1])});
}

class RowMask {
 public:
  KC_INLINE RowMask(const AttentionParams& p, const Sequence& s, int query, int head)
      : m_(p.masks),
        position_(s.whole_position(p, query)),
        first_masked_(s.whole_length(p) - m_.dense.width),
        slope_(m_.slopes.at(s.index, head, 0.0f)),
        row_(m_.dense.data + (s.q_start + query) * m_.dense.token_stride +
             head * m_.dense.head_stride) {
    const KeyRange bounds = s.visible(p, query, query);
    for (int i = 0; i < kMaxKeyRanges; ++i) ranges_[i] = given_range(p, s, query, i, bounds);
  }

  // The keys that it may see are the union of kMaxKeyRanges of these.
  KC_INLINE KeyRange range(int index) const { return ranges_[index]; }

  KC_INLINE bool may_see(int key) const {
    bool inside = false;
    for (const KeyRange& range : ranges_) inside |= range.contains(key);
    return inside;
  }

  // The dense mask's row, and its column for a key. Keys at negative columns are left as they are.
  KC_INLINE const char* dense_row() const { return row_; }
  KC_INLINE int column(int key) const { return m_.position_of(key) - first_masked_; }

  // For a key that it may see.
  KC_INLINE float slope_bias(int key) const {
    const int distance = position_ - m_.position_of(key);
    return slope_ * static_cast<float>(distance < 0 ? distance : -distance);
  }

  // In base e, after the soft cap.
  KC_INLINE float bias(int key) const {
    if (!may_see(key)) return -kInfinity;
    return slope_bias(key) + (column(key) < 0 ? 0.0f : m_.dense.bias(row_, column(key)));
  }

  // The longest run of keys that it sees with no bias.
  KC_INLINE KeyRange plain_keys() const {
    if (m_.slopes.data) return {};
    KeyRange longest = {};
    for (const KeyRange& range : ranges_) {
      const KeyRange part = intersect(range, {0, m_.key_from(first_masked_)});
      if (part.size() > longest.size()) longest = part;
    }
    return longest;
  }

 private:
  const Masks& m_;
  int position_, first_masked_;
  float slope_;
  const char* row_;
  KeyRange ranges_[kMaxKeyRanges];
};

// Covers every key that any of the queries first..last sees.
struct KeySpans {
  KeyRange spans[kMaxKeyRanges];  // in any order; they may be empty, and may overlap

  KC_INLINE KeySpans(const AttentionParams& p, const Sequence& s, int first, int last) {
    const KeyRange bounds = s.visible(p, first, last);
    for (int i = 0; i < kMaxKeyRanges; ++i) {
      spans[i] = given_range(p, s, first, i, bounds);
      if (!p.masks.ranges || i >= p.masks.range_count) continue;
      for (int query = first + 1; query <= last; ++query) {
        spans[i] = hull(spans[i], given_range(p, s, query, i, bounds));
      }
    }
  }

  // The first covered key from `key` on, or kUnbounded.
  KC_INLINE int next(int key) const {
    int nearest = kUnbounded;
    for (const KeyRange& span : spans) {
      const KeyRange rest = intersect(span, {key, kUnbounded});
      if (!rest.empty() && rest.begin < nearest) nearest = rest.begin;
    }
    return nearest;
  }

  KC_INLINE KeyRange whole() const {
    KeyRange all = {};
    for (const KeyRange& span : spans) all = hull(all, span);
    return all;
  }
};

}  // namespace kernelcut
