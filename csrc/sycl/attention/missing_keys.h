// A GPU cannot refuse bad lengths or pages without a sync. So loads are clamped to the cache, and
// the rows that see a key which is not there become NaN.
#pragma once

#include <limits>

#include "sycl/attention/block.h"

namespace kernelcut::xpu {

// For a work-group that has walked a range of its block's keys.
template <class Block>
class MissingKeys {
 public:
  // The whole work-group calls this.
  KC_INLINE MissingKeys(const AttentionParams& p, const Block& block, const WorkItem& me,
                        KeyRange keys)
      : p_(p), block_(block), keys_(keys) {
    if (!p.cu_seqlens_q) return;
    const Sequence owner = load_sequence(p, block.sequence.index);
    const int32_t* const ends = p.cu_seqlens_k;
    const int64_t length =
        ends ? int64_t{ends[owner.index + 1]} - ends[owner.index] : p.seqused_k[owner.index];
    in_all_rows_ = length != owner.k_len;
    if (!p.block_table || keys.empty()) return;

    // A dense call has a key of each page looked at.
    const int step = Block::kIsSparse ? 1 : p.page_size;
    const int64_t stride = int64_t{step} * me.items();
    bool found = false;
    KC_NO_UNROLL
    for (int64_t key = keys.begin / step * step + int64_t{step} * me.index(); key < keys.end;
         key += stride) {
      const int named =
          Block::kIsSparse ? key_index(p, block.sequence.q_start, block.kv_head, key) : key;
      found |= names_key(owner, named) && lacks_page_of(named);
    }
    (Block::kIsSparse ? in_all_rows_ : in_some_rows_) |= me.in_any_item(found);
  }

  // The sum of a row's weights, or NaN.
  KC_INLINE float spoil(float sum, Row row) const {
    const bool misses = in_all_rows_ || (!Block::kIsSparse && in_some_rows_ && sees_one(row));
    return misses ? std::numeric_limits<float>::quiet_NaN() : sum;
  }

 private:
  KC_INLINE bool lacks_page_of(int key) const {
    return raw_table_entry(p_, block_.sequence, key / p_.page_size) >= uint32_t(p_.pages);
  }

  KC_INLINE bool sees_one(Row row) const {
    const RowMask mask(p_, block_.sequence, row.query, row.head);
    KC_NO_UNROLL
    for (int key = keys_.begin; key < keys_.end; ++key) {
      if (lacks_page_of(key) && mask.bias(key) != -kInfinity) return true;
    }
    return false;
  }

  const AttentionParams& p_;
  const Block& block_;
  KeyRange keys_;
  bool in_all_rows_ = false, in_some_rows_ = false;
};

}  // namespace kernelcut::xpu
