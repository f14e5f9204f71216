// Where a block's keys come from. Keys are numbered as the softmax sees them, and a source turns
// each number into a position in the cache, or -1 for none.
#pragma once

#include "common/sparse.h"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

template <class Form>
class DenseKeys {
 public:
  KC_DEVICE DenseKeys(const KernelParams&, const HeadGroup& group, KeyRange in_use)
      : group_(group), in_use_(in_use) {}

  // Each step may wait for memory, so the loader takes them a tile apart.
  KC_DEVICE int index(const KernelParams&, int key) const { return key; }
  KC_DEVICE int position(int index) const { return in_use_.contains(index) ? index : -1; }
  KC_DEVICE uint32_t entry(const KernelParams& p, int position) const {
    return position < 0 ? 0 : group_.table_entry<Form>(p, position);
  }
  KC_DEVICE KeyPlace place(const KernelParams& p, int position, uint32_t entry) const {
    return group_.place<Form>(p, position, entry);
  }

 private:
  HeadGroup group_;
  KeyRange in_use_;
};

class SparseKeys {
 public:
  KC_DEVICE SparseKeys(const KernelParams& p, const HeadGroup& group, KeyRange)
      : owner_{sequence_of_token(p, group.sequence.q_start), group.kv_head},
        token_(group.sequence.q_start) {}

  // Has no queries if the token belongs to no sequence.
  KC_DEVICE const Sequence& owner() const { return owner_.sequence; }

  KC_DEVICE int index(const KernelParams& p, int key) const {
    return key_index(p, token_, owner_.kv_head, key);
  }
  KC_DEVICE int position(int index) const { return names_key(owner_.sequence, index) ? index : -1; }
  KC_DEVICE uint32_t entry(const KernelParams& p, int position) const {
    return position < 0 ? 0 : owner_.table_entry(p, position);
  }
  KC_DEVICE KeyPlace place(const KernelParams& p, int position, uint32_t entry) const {
    if (p.cu_seqlens_q) return owner_.place(p, position, entry);
    return {p.by_page_size.quotient(position), p.by_page_size.remainder(position)};
  }

 private:
  HeadGroup owner_;
  int token_;
};

template <bool kSparse, class Form = Plain>
using KeySource = std::conditional_t<kSparse, SparseKeys, DenseKeys<Form>>;

}  // namespace kernelcut::cuda
