// A GPU cannot refuse bad lengths or pages without a sync. So loads are clamped to the cache, and
// the rows that see a key which is not there become NaN.
#pragma once

#include "common/sparse.h"
#include "cuda/common/logits.cuh"

namespace kernelcut::cuda {

// It passes the cache, or is not this rank's share of the whole.
template <class Form>
KC_DEVICE bool has_bad_length(const KernelParams& p, const HeadGroup& group) {
  const Sequence& s = group.sequence;
  return s.has_bad_length || (Form::kGeneral && p.masks.all_keys && !group.is_run<Form>() &&
                              s.k_len != p.masks.key_from(s.whole_length(p)));
}

template <class Form>
KC_DEVICE bool may_miss_keys(const KernelParams& p, const HeadGroup& group) {
  return MissedPage::is_set() | has_bad_length<Form>(p, group);
}

// Whether a row that has walked `keys` has seen one that is not there. It is for rare cases.
template <class Form>
KC_DEVICE bool misses_key(const KernelParams& p, const HeadGroup& group, int row, KeyRange keys) {
  const Sequence& s = group.sequence;
  if (has_bad_length<Form>(p, group)) return true;
  if (!p.block_table) return false;
  const auto is_missing = [&](uint32_t entry) { return entry >= uint32_t(p.pages); };
  if constexpr (Form::kSparse) {
    const HeadGroup owner = {load_sequence(p, s.index)};
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; ++key) {
      const int index = key_index(p, s.q_start, group.kv_head, key);
      if (names_key(owner.sequence, index) && is_missing(owner.table_entry(p, index))) return true;
    }
  } else {
    keys = intersect(keys, group.row_keys<Form>(p, row));
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!is_missing(group.table_entry<Form>(p, key))) {
        if (p.page_size % 16 == 0) key |= 15;
        continue;
      }
      if (!(Form::kGeneral && p.masks.by_key)) return true;
      if (row_mask<Form>(p, group, row).bias(group.stored<Form>(key)) != -kInfinity) return true;
    }
  }
  return false;
}

}  // namespace kernelcut::cuda
