// Which keys an assignment covers, and where they are: a run of a sequence, or a list of indices.
#pragma once

#include "common/sparse.h"
#include "cuda/mla/schedule.cuh"

namespace kernelcut::mla {

// Both kinds give the segment, and for each of its keys a position in the sequence. A key that does
// not exist, or that no row sees, is loaded as zeros.
class DenseKeys {
 public:
  Segment segment;

  KC_DEVICE DenseKeys(const Params& p, const Assignment& a) {
    const HeadGroup group = {a.sequence, 0};
    seen_ = group.visible(p, a.row_block * kRows, kRows);
    const int first = clamp_to(seen_.begin / kKeys, a.first_tile, a.end_tile - 1);
    const int end = clamp_to(ceil_div(seen_.end, kKeys), first + 1, a.end_tile);
    segment = {group, a.row_block * kRows, first * kKeys, end - first, a.part, a.parts};
  }

  KC_DEVICE int position(const Params&, int key) const { return seen_.contains(key) ? key : -1; }

  KC_DEVICE uint32_t table_entry(const Params& p, int position) const {
    return position < 0 ? 0 : segment.group.table_entry(p, position);
  }

  KC_DEVICE bool exists(int position) const { return position >= 0; }

  KC_DEVICE KeyPlace place(const Params& p, int position, uint32_t entry) const {
    return segment.group.place(p, position, entry);
  }

 private:
  KeyRange seen_;
};

class SparseKeys {
 public:
  Segment segment;  // has no queries if the token belongs to no sequence

  KC_DEVICE SparseKeys(const Params& p, const Assignment& a) {
    const uint32_t blocks = ceil_div(p.heads, kRows);
    const int token = a.row_block / blocks, first_key = a.first_tile * kKeys;
    owner_ = {sequence_of_token(p, token), 0};
    const Sequence own = {owner_.sequence.index, token, owner_.sequence.q_len > 0, 0, 0};
    segment = {{own, 0}, int(a.row_block % blocks) * kRows, first_key, 0, a.part, a.parts};
    segment.tiles = key_tiles<kKeys>({first_key, end_of_named(p, first_key, a.end_tile * kKeys)});
  }

  KC_DEVICE int position(const Params& p, int key) const {
    return key_index(p, segment.group.sequence.q_start, 0, key);
  }

  KC_DEVICE uint32_t table_entry(const Params& p, int position) const {
    return exists(position) && p.cu_seqlens_q ? owner_.table_entry(p, position) : 0;
  }

  KC_DEVICE bool exists(int position) const { return names_key(owner_.sequence, position); }

  KC_DEVICE KeyPlace place(const Params& p, int position, uint32_t entry) const {
    if (p.cu_seqlens_q) return owner_.place(p, position, entry);
    return {p.by_page_size.quotient(position), p.by_page_size.remainder(position)};
  }

 private:
  // A short row is padded with -1, and the padding should cost no products.
  KC_DEVICE int end_of_named(const Params& p, int begin, int end) const {
    constexpr int kLoads = 8;
#pragma unroll 1
    for (; end > begin + kKeys; end -= 32 * kLoads) {
      int found = 0;
#pragma unroll
      for (int i = kLoads; i > 0; --i) {
        const int key = max(begin, end - 32 * (kLoads - i) - lane_index() - 1);
        found = max(found, exists(position(p, key)) ? key + 1 : 0);
      }
      if ((found = __reduce_max_sync(kAllLanes, found))) return found;
    }
    return end;
  }

  HeadGroup owner_;
};

template <bool kSparse>
using KeysOf = std::conditional_t<kSparse, SparseKeys, DenseKeys>;

struct Key {
  KeyPlace place;
  bool exists;

  template <class T>
  KC_DEVICE const T* row(const TensorView& tensor, int first_dim = 0) const {
    return exists ? tensor.row<const T>(place.page, place.slot, 0) + first_dim : nullptr;
  }
};

// Follows one key of each tile. Its index and its table entry are each read a tile before they are
// needed.
template <class Keys>
class KeyWalk {
 public:
  KC_DEVICE KeyWalk(const Params& p, const Keys& keys, int row)
      : key_(keys.segment.first_key + row),
        position_(keys.position(p, key_)),
        next_position_(keys.position(p, key_ + kKeys)),
        entry_(keys.table_entry(p, position_)) {}

  KC_DEVICE Key next(const Params& p, const Keys& keys) {
    const Key key = {keys.place(p, position_, entry_), keys.exists(position_)};
    key_ += kKeys;
    position_ = next_position_;
    entry_ = keys.table_entry(p, position_);
    next_position_ = keys.position(p, key_ + kKeys);
    return key;
  }

 private:
  int key_, position_, next_position_;
  uint32_t entry_;
};

}  // namespace kernelcut::mla
