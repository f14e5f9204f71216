// Where a block's keys come from. Keys are numbered as the softmax sees them, and a source turns
// each number into a position in the cache, or -1 for none.
#pragma once

#include "common/sparse.h"
#include "cuda/wide/params.cuh"

namespace kernelcut::wide {

template <class Form>
class DenseKeys {
 public:
  KC_DEVICE DenseKeys(const Params&, const HeadGroup& group, KeyRange in_use)
      : group_(group), in_use_(in_use) {}

  // Each step may wait for memory, so the loader takes them a tile apart.
  KC_DEVICE int index(const Params&, int key) const { return key; }
  KC_DEVICE int position(int index) const { return in_use_.contains(index) ? index : -1; }
  KC_DEVICE uint32_t entry(const Params& p, int position) const {
    return position < 0 ? 0 : group_.table_entry<Form>(p, position);
  }
  KC_DEVICE KeyPlace place(const Params& p, int position, uint32_t entry) const {
    return group_.place<Form>(p, position, entry);
  }

 private:
  const HeadGroup& group_;
  KeyRange in_use_;
};

class SparseKeys {
 public:
  KC_DEVICE SparseKeys(const Params& p, const HeadGroup& group, KeyRange)
      : owner_{sequence_of_token(p, group.sequence.q_start), group.kv_head},
        token_(group.sequence.q_start) {}

  KC_DEVICE int index(const Params& p, int key) const {
    return key_index(p, token_, owner_.kv_head, key);
  }
  KC_DEVICE int position(int index) const { return names_key(owner_.sequence, index) ? index : -1; }
  KC_DEVICE uint32_t entry(const Params& p, int position) const {
    return position < 0 ? 0 : owner_.table_entry(p, position);
  }
  KC_DEVICE KeyPlace place(const Params& p, int position, uint32_t entry) const {
    if (p.cu_seqlens_q) return owner_.place(p, position, entry);
    return {p.by_page_size.quotient(position), p.by_page_size.remainder(position)};
  }

 private:
  HeadGroup owner_;
  int token_;
};

template <class Config>
using KeySource = std::conditional_t<Config::kSparse, SparseKeys, DenseKeys<Config>>;

}  // namespace kernelcut::wide
