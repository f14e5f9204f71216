// Which keys a piece covers, and where they are: a run of a sequence, or a list of indices.
#pragma once

#include "cuda/common/key_sources.cuh"
#include "cuda/mla/params.cuh"

namespace kernelcut::mla {

// A key that does not exist, or that no row sees, is loaded as zeros.
template <bool kSparse>
struct SegmentKeys {
  Segment segment;  // has no queries if a sparse call's token belongs to no sequence
  KeySource<kSparse> source;
};

KC_DEVICE SegmentKeys<false> dense_keys(const Params& p, const Piece& piece) {
  const HeadGroup group =
      piece.line == kOwnKeys ? HeadGroup{load_sequence(p, piece.entry), 0} : group_of_run(p, piece);
  const KeyRange seen = group.visible(p, piece.first_row, kRows);
  const int end_tile = piece.first_tile + piece.tiles;
  const int first = clamp_to(seen.begin / kKeys, piece.first_tile, end_tile - 1);
  const int end = clamp_to(ceil_div(seen.end, kKeys), first + 1, end_tile);
  return {{group, piece.first_row, first * kKeys, end - first}, {p, group, seen}};
}

// A short row of indices is padded with -1, and the padding should cost no products.
KC_DEVICE int end_of_named(const Params& p, const SparseKeys& source, int begin, int end) {
  constexpr int kLoads = 8;
#pragma unroll 1
  for (; end > begin + kKeys; end -= 32 * kLoads) {
    int found = 0;
#pragma unroll
    for (int i = kLoads; i > 0; --i) {
      const int key = max(begin, end - 32 * (kLoads - i) - lane_index() - 1);
      found = max(found, source.position(source.index(p, key)) < 0 ? 0 : key + 1);
    }
    if ((found = __reduce_max_sync(kAllLanes, found))) return found;
  }
  return end;
}

KC_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A producer's reads return in order, so one that goes to memory holds up the keys behind it, even
// those in L2. It asks for a row block's indices before they are needed, and for few heads'
// queries.
KC_DEVICE void prefetch_row_block(const Params& p, uint32_t row_block) {
  const int token = row_block / ceil_div(p.heads, kRows), column = 32 * threadIdx.x;
  if (token >= p.total_q) return;
  if (column < p.indices.count) prefetch_line(p.indices.data + token * p.indices.stride + column);
  const int head = threadIdx.x / 8;
  if (p.heads > kWarpRows || head >= p.heads) return;
  // A sparse call's queries have 16 bits.
  prefetch_line(p.terms.q_main.row<uint16_t>(0, token, head) + threadIdx.x % 8 * 64);
  if (threadIdx.x % 8 == 0) prefetch_line(p.terms.q_rest.row<uint16_t>(0, token, head));
}

KC_DEVICE SegmentKeys<true> sparse_keys(const Params& p, const Piece& piece) {
  const uint32_t blocks = ceil_div(p.heads, kRows), row_block = uint32_t(piece.first_row) / kRows;
  const int token = row_block / blocks, first_key = piece.first_tile * kKeys;
  const SparseKeys source(p, {{0, token}, 0}, {});
  const Sequence& owner = source.owner();
  const HeadGroup group = {{owner.index, token, owner.q_len > 0, 0, 0, owner.has_bad_length}, 0};
  const KeyRange named = {first_key,
                          end_of_named(p, source, first_key, first_key + piece.tiles * kKeys)};
  return {{group, int(row_block % blocks) * kRows, first_key, key_tiles<kKeys>(named)}, source};
}

template <bool kSparse>
KC_DEVICE SegmentKeys<kSparse> keys_of(const Params& p, const Piece& piece) {
  if constexpr (kSparse) {
    return sparse_keys(p, piece);
  } else {
    return dense_keys(p, piece);
  }
}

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
        position_(keys.source.position(keys.source.index(p, key_))),
        next_index_(keys.source.index(p, key_ + kKeys)),
        entry_(keys.source.entry(p, position_)) {}

  KC_DEVICE Key next(const Params& p, const Keys& keys) {
    const Key key = {keys.source.place(p, position_, entry_), position_ >= 0};
    key_ += kKeys;
    position_ = keys.source.position(next_index_);
    entry_ = keys.source.entry(p, position_);
    next_index_ = keys.source.index(p, key_ + kKeys);
    return key;
  }

 private:
  int key_, position_, next_index_;
  uint32_t entry_;
};

}  // namespace kernelcut::mla
