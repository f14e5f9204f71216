// A work-group's local memory: its queries, and one tile of K and V at a time, widened to fp32.
#pragma once

#include <type_traits>

#include "common/latent.h"
#include "sycl/attention/block.h"
#include "sycl/common/packets.h"

namespace kernelcut::xpu {

template <class Config>
using BlockOf = Block<Config::kSubGroups * Config::kSubGroupRows, Config::kSparse>;

// Where a block's keys are.
template <class Config>
class KeyFinder {
 public:
  KC_INLINE KeyFinder(const AttentionParams& p, const BlockOf<Config>& block)
      : p_(p),
        block_(block),
        owner_(Config::kSparse ? sequence_of_token(p, block.sequence.q_start) : block.sequence) {}

  // A sparse call's column may name none.
  KC_INLINE bool exists(int key) const { return !Config::kSparse || names_key(owner_, index(key)); }

  KC_INLINE KeyPlace place(int key) const {
    return Config::kSparse ? indexed_place(p_, owner_, index(key)) : key_place(p_, owner_, key);
  }

 private:
  KC_INLINE int index(int column) const {
    return key_index(p_, block_.sequence.q_start, block_.kv_head, column);
  }

  const AttentionParams& p_;
  const BlockOf<Config>& block_;
  Sequence owner_;
};

// With q_v, a row of `queries` is q's and then q_v's, and a column of `keys` is k's and then v's.
template <class Config>
class Tiles {
 public:
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  static constexpr int kRows = BlockOf<Config>::kRows, kKeys = Config::kBlockKeys;
  // The widest heads leave no room for fp32 queries, or for K and V side by side.
  static constexpr bool kTakeTurns = Config::kHeadDimV > 256;
  // Odd, so that lanes that each write a row of V meet different banks.
  static constexpr int kValueStride = Config::kHeadDimV + 1;

  std::conditional_t<kTakeTurns, Q, FP32> queries[kRows][Config::kHeadDimQK];
  float weights[kRows][kKeys];

  // Transposed, so that a lane takes a key.
  KC_INLINE auto keys() { return reinterpret_cast<float (*)[kKeys]>(floats_); }
  KC_INLINE auto values() { return reinterpret_cast<float (*)[kValueStride]>(floats_ + kValues); }

  // Each sub-group loads its own rows.
  KC_INLINE void load_queries(const AttentionParams& p, const BlockOf<Config>& block,
                              const WorkItem& me) {
    constexpr int kLanesPerRow = kLanes / Config::kSubGroupRows;
    const int index = me.sub_group() * Config::kSubGroupRows + me.lane() / kLanesPerRow;
    const Row row = block.row(p, index);
    KC_NO_UNROLL
    for (int term = 0; term < terms(p); ++term) {
      const TensorView q = term ? p.q_v : p.q;
      auto* const to = queries[index] + term * p.head_dim_qk;
      read_part<kLanesPerRow>(q.row<const Q>(0, block.token(row), row.head), has_aligned_rows<Q>(q),
                              term ? p.head_dim_v : p.head_dim_qk, me.lane() % kLanesPerRow,
                              [&](int d, Q x) {
                                if constexpr (kTakeTurns) {
                                  to[d] = x;
                                } else {
                                  to[d] = {to_float(x)};
                                }
                              });
    }
  }

  // The place in the tile of the key of which this work-item loads a part.
  KC_INLINE static int place_of(const WorkItem& me) {
    return me.sub_group() % kColumns * kLanes + me.lane();
  }

  // With q_v the two terms have their own descales, so those go into the tile.
  KC_INLINE void load_key(const AttentionParams& p, const BlockOf<Config>& block,
                          const WorkItem& me, KeyPlace at) {
    KC_NO_UNROLL
    for (int term = 0; term < terms(p); ++term) {
      const HeadScalars descales = term ? p.v_descale : p.k_descale;
      const bool descaled = is_quantised(KV::kType) && terms(p) > 1;
      const float descale =
          descaled ? descales.at(block.sequence.index, block.kv_head, 1.0f) : 1.0f;
      float* const to = &keys()[term * p.head_dim_qk][place_of(me)];
      widen(p, term, at, block.kv_head, me, [&](int d, float x) { to[d * kKeys] = x * descale; });
    }
  }

  KC_INLINE void load_value(const AttentionParams& p, const BlockOf<Config>& block,
                            const WorkItem& me, KeyPlace at) {
    float* const to = values()[place_of(me)];
    widen(p, true, at, block.kv_head, me, [&](int d, float x) { to[d] = x; });
  }

  KC_INLINE static int terms(const AttentionParams& p) {
    return p.value_form == ValueForm::kScored ? 2 : 1;
  }

 private:
  static constexpr int kColumns = kKeys / kLanes, kParts = Config::kSubGroups / kColumns;
  static constexpr int kKeyFloats = Config::kHeadDimQK * kKeys, kValueFloats = kKeys * kValueStride;
  static constexpr int kValues = kTakeTurns ? 0 : kKeyFloats;

  // Calls put(d, float) for this work-item's part of a row of K or V.
  template <class Put>
  KC_INLINE static void widen(const AttentionParams& p, bool of_v, KeyPlace at, int kv_head,
                              const WorkItem& me, Put put) {
    const int part = me.sub_group() / kColumns, dims = of_v ? p.head_dim_v : p.head_dim_qk;
    if constexpr (Config::kSparse && kMeetScaledRows<Q, KV>) {
      if (p.scaled_rows) return widen_scaled_row(p, of_v, at, kv_head, part, put);
      if (p.exponent_rows) return widen_exponent_row(p, at, part, put);
    }
    const TensorView tensor = of_v ? p.v : p.k;
    read_part<kParts>(tensor.row<const KV>(at.page, at.slot, kv_head), has_aligned_rows<KV>(tensor),
                      dims, part, [&](int d, KV x) { put(d, to_float(x)); });
  }

  template <class Put>
  KC_INLINE static void widen_scaled_row(const AttentionParams& p, bool of_v, KeyPlace at,
                                         int kv_head, int part, Put put) {
    const auto& row = *reinterpret_cast<const ScaledRow*>(p.v.row<KV>(at.page, at.slot, kv_head));
    const int dims = (of_v ? ScaledRow::kLatentDims : ScaledRow::kRopeDims) / kParts;
    KC_NO_UNROLL
    for (int d = part * dims; d < (part + 1) * dims; ++d) {
      put(d, of_v ? to_float(row.latent[d]) * row.descales[d / ScaledRow::kGroupDims]
                  : to_float(row.rope[d]));
    }
  }

  template <class Put>
  KC_INLINE static void widen_exponent_row(const AttentionParams& p, KeyPlace at, int part,
                                           Put put) {
    using Stored = ExponentRow;
    const auto& row = *reinterpret_cast<const Stored*>(p.k.row<KV>(at.page, at.slot, 0));
    const uint8_t* const exponents = Stored::exponents(p, at);
    constexpr int kDims = Stored::kDims / kParts;
    KC_NO_UNROLL
    for (int d = part * kDims; d < (part + 1) * kDims; ++d) {
      put(d, d < Stored::kFp8Dims
                 ? to_float(row.latent[d]) * Stored::descale(exponents[d / Stored::kGroupDims])
                 : to_float(row.rope[d - Stored::kFp8Dims]));
    }
  }

  float floats_[std::max(kKeyFloats, kValues + kValueFloats)];
};

}  // namespace kernelcut::xpu
