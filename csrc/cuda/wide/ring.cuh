// A ring of tiles in shared memory, which the whole block fills with cp.async. A run of keys takes
// one slot when V is a part of K, and otherwise two: K, then V.
#pragma once

#include "cuda/common/exponent_rows.cuh"
#include "cuda/common/key_sources.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/wide/params.cuh"

namespace kernelcut::wide {

template <class Config>
class Ring {
  using KV = typename Config::KV;
  static constexpr int kKeys = Config::kBlockKeys, kSlots = Config::kSlots;
  using MainTile = Tile<KV, kKeys, kMainDims>;
  using RestTile = Tile<RestElement<Config>, kKeys, kRestDims>;

 public:
  static constexpr int kRestAt = MainTile::kBytes, kDescalesAt = kRestAt + RestTile::kBytes;
  static constexpr int kDescaleBytes =
      kScaledRows<Config> ? layout_of(kRowsOf<Config>).descale_bytes() : 0;
  static constexpr int kSlotBytes = kDescalesAt + kKeys * kDescaleBytes;
  static constexpr int kBytes = kSlots * kSlotBytes;

  // Starts to load. No thread may still be reading the ring's memory.
  KC_DEVICE Ring(const Params& p, const KeySource<Config::kSparse, Config>& source, int kv_head,
                 int first_key, int end_key, int purged_key, uint32_t memory)
      : source_(source),
        kv_head_(kv_head),
        key_(first_key),
        end_key_(end_key),
        purged_key_(purged_key),
        memory_(memory) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) index_[pass] = source.index(p, key_ + row(pass));
    look_ahead(p);
#pragma unroll 1
    for (int slot = 0; slot < kSlots - 1; ++slot) load_next(p, slot);
  }

  // Gives up the slot that it returned last, and waits for the next. It is a barrier for the block.
  KC_DEVICE uint32_t advance(const Params& p) {
    wait_copies<kSlots - 2>();
    __syncthreads();
    load_next(p, slot_);
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    return memory_ + slot_ * kSlotBytes;
  }

 private:
  // Eight lanes copy a row. Spare threads share its columns, and too few make several passes.
  static constexpr int kRowsAtOnce = 4 * Config::kRowGroups * Config::kSlices;
  static constexpr int kParts = ceil_div(kRowsAtOnce, kKeys),
                       kPasses = ceil_div(kKeys, kRowsAtOnce);
  using PartTile = Tile<KV, kKeys, kMainDims / kParts>;

  KC_DEVICE static int row(int pass) { return threadIdx.x / 8 % kKeys + pass * kRowsAtOnce; }
  KC_DEVICE static int part() { return kParts == 1 ? 0 : threadIdx.x / 8 / kKeys; }

  // Finds the run of keys at key_, and asks for the indices of the one after it.
  KC_DEVICE void look_ahead(const Params& p) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      position_[pass] = source_.position(index_[pass]);
      entry_[pass] = source_.entry(p, position_[pass]);
      index_[pass] = source_.index(p, key_ + kKeys + row(pass));
    }
  }

  KC_DEVICE void load_next(const Params& p, int slot) {
    if (key_ < end_key_) {
      const uint32_t target = memory_ + slot * kSlotBytes;
      if constexpr (kExponentRows<Config>) {
        store_exponent_rows(p, target);
      } else if (values_next_) {
        copy<PartTile>(p, p.v, p.head_dim_v, part(), target);
      } else {
        copy<PartTile>(p, p.terms.k_main, p.terms.main_dims, part(), target);
        if (p.terms.rest_dims && part() == 0) {
          copy<RestTile>(p, p.terms.k_rest, p.terms.rest_dims, 0, target + kRestAt);
        }
        if constexpr (kScaledRows<Config>) copy_descales(p, target + kDescalesAt);
      }
      values_next_ = !p.latent && !values_next_;
      if (!values_next_) key_ += kKeys, look_ahead(p);
    }
    commit_copies();
  }

  KC_DEVICE const char* stored_row(const Params& p, const TensorView& tensor, int pass) const {
    const KeyPlace place = source_.place(p, max(position_[pass], 0), entry_[pass]);
    return reinterpret_cast<const char*>(tensor.row<KV>(place.page, place.slot, kv_head_));
  }

  KC_DEVICE void copy_descales(const Params& p, uint32_t target) const {
    if (threadIdx.x % 8 != 0 || part() != 0) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async<kDescaleBytes>(target + row(pass) * kDescaleBytes,
                                stored_row(p, p.v, pass) + kMainDims, position_[pass] >= 0);
    }
  }

  // These pass through registers. A lane takes eight dims of each block of the tile.
  KC_DEVICE void store_exponent_rows(const Params& p, uint32_t tile) const {
    constexpr RowLayout kLayout = layout_of(kRowsOf<Config>);
    constexpr int kBlocks = kLayout.fp8_dims / 64, kBlockGroups = 64 / kLayout.group_dims;
    constexpr int kExponentEights = kLayout.descale_bytes() / 8;
    static_assert(kParts == 1 && kPasses == 1 && kLayout.dims() == kMainDims && kBlockGroups > 0);
    static_assert(kLayout.descale_bytes() % 8 == 0 && kBlocks + (kLayout.rope_dims > 0) == 8);
    const int chunk = threadIdx.x % 8;
    uint2 exponents[kExponentEights] = {}, stored[kBlocks] = {}, rope[2] = {};
    if (position_[0] >= 0) {
      const KeyPlace place = source_.place(p, position_[0], entry_[0]);
      const StoredRow from = kernelcut::stored_row(p, kLayout, place, kv_head_);
      const auto* eights = reinterpret_cast<const uint2*>(from.start);
#pragma unroll
      for (int i = 0; i < kExponentEights; ++i)
        exponents[i] = reinterpret_cast<const uint2*>(from.descales)[i];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) stored[block] = eights[8 * block + chunk];
      eights += kLayout.rope_at() / 8 + 2 * chunk;
      if constexpr (kLayout.rope_dims > 0) rope[0] = eights[0], rope[1] = eights[1];
    }
    const uint32_t target = tile + MainTile::offset(row(0), chunk);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int first = block * kBlockGroups;
      const uint32_t descales =
          descale_pair(exponents[first / 8], first % 8 + chunk * kBlockGroups / 8);
      store_shared(target + block * MainTile::kBlockBytes, descaled(stored[block].x, descales),
                   descaled(stored[block].y, descales));
    }
    if constexpr (kLayout.rope_dims > 0)
      store_shared(target + kBlocks * MainTile::kBlockBytes, rope[0], rope[1]);
  }

  // Missing keys and the columns from `dims` on become zeros.
  template <class Part>
  KC_DEVICE void copy(const Params& p, const TensorView& tensor, int dims, int part,
                      uint32_t tile) const {
    const int bytes = dims * sizeof(typename Part::Element);
    const int first_byte = part * Part::kChunks * 16 + threadIdx.x % 8 * 16;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* source = stored_row(p, tensor, pass) + first_byte;
      const int bytes_left = position_[pass] < 0 ? 0 : bytes - first_byte;
      // Ends in an XOR, for the reason that copy_16_rows() gives.
      const uint32_t target =
          (tile + part * Part::kBytes + row(pass) * 128) ^ ((threadIdx.x ^ row(pass)) % 8 * 16);
      if (kIsQuantised<KV> && __builtin_expect(p.narrow_kv, 0)) {
        copy_narrow_chunks<Part>(target, source, bytes_left);
      } else {
        copy_chunks<Part, Config::kStreams ? Reuse::kNone : Reuse::kLikely>(
            target, source, bytes_left,
            !Config::kSparse && key_ < purged_key_ ? evict_normal() : evict_first());
      }
    }
  }

  const KeySource<Config::kSparse, Config>& source_;
  int kv_head_, key_, end_key_;
  int purged_key_;  // from which on L2 is told to give the keys up first
  uint32_t memory_;
  int slot_ = kSlots - 1;
  bool values_next_ = false;
  int index_[kPasses], position_[kPasses];
  uint32_t entry_[kPasses];
};

}  // namespace kernelcut::wide
