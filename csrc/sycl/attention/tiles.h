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
  static constexpr int kValueDims = Config::kHeadDimV;
  // The widest heads leave no room for fp32 queries, or for K and V side by side.
  static constexpr bool kTakeTurns = Config::kHeadDimV > 256;

  std::conditional_t<kTakeTurns, Q, FP32> queries[kRows][Config::kHeadDimQK];
  float weights[kRows][kKeys];

  // Transposed, so that a lane takes a key.
  KC_INLINE auto keys() { return reinterpret_cast<float (*)[kKeys]>(floats_); }
  KC_INLINE auto values() { return reinterpret_cast<float (*)[kValueDims]>(floats_ + kValues); }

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

  // The place in the tile of the key of whose K this work-item loads a part.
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
      widen_part(p, term, at, block.kv_head, me.sub_group() / kColumns,
                 [&](int d, float x) { to[d * kKeys] = x * descale; });
    }
  }

  // A sub-group loads a whole row, so its lanes read and write neighbours.
  KC_INLINE void load_value(const AttentionParams& p, int kv_head, const WorkItem& me, KeyPlace at,
                            int place) {
    const KV* const row = p.v.row<const KV>(at.page, at.slot, kv_head);
    const auto copy = [&](int d) {
      values()[place][d] =
          has_descales(p) ? descaled_element(p, true, at, kv_head, d) : to_float(row[d]);
    };
    const int whole = p.head_dim_v / kLanes * kLanes;
    KC_NO_UNROLL
    for (int first = 0; first < whole; first += kLanes) copy(first + me.lane());
    if (whole + me.lane() < p.head_dim_v) copy(whole + me.lane());
  }

  KC_INLINE static int terms(const AttentionParams& p) {
    return p.value_form == ValueForm::kScored ? 2 : 1;
  }

 private:
  static constexpr int kColumns = kKeys / kLanes, kParts = Config::kSubGroups / kColumns;
  static constexpr int kKeyFloats = Config::kHeadDimQK * kKeys, kValueFloats = kKeys * kValueDims;
  static constexpr int kValues = kTakeTurns ? 0 : kKeyFloats;

  // Whether the cache's rows carry their own descales.
  KC_INLINE static bool has_descales(const AttentionParams& p) {
    return Config::kSparse && kMeetScaledRows<Q, KV> && p.rows != RowFormat::kPlain;
  }

  // Calls put(d, float) for one part of a row of K or V.
  template <class Put>
  KC_INLINE static void widen_part(const AttentionParams& p, bool of_v, KeyPlace at, int kv_head,
                                   int part, Put put) {
    const int dims = of_v ? p.head_dim_v : p.head_dim_qk;
    if (has_descales(p)) {
      KC_NO_UNROLL
      for (int d = dims * part / kParts; d < dims * (part + 1) / kParts; ++d) {
        put(d, descaled_element(p, of_v, at, kv_head, d));
      }
      return;
    }
    const TensorView tensor = of_v ? p.v : p.k;
    read_part<kParts>(tensor.row<const KV>(at.page, at.slot, kv_head), has_aligned_rows<KV>(tensor),
                      dims, part, [&](int d, KV x) { put(d, to_float(x)); });
  }

  KC_INLINE static float descaled_element(const AttentionParams& p, bool of_v, KeyPlace at,
                                          int kv_head, int d) {
    const RowLayout layout = layout_of(p.rows);
    const bool is_rope = !of_v && p.value_form == ValueForm::kScored;
    return stored_row(p, layout, at, kv_head).value(layout, is_rope ? kLatentDims + d : d);
  }

  alignas(64) float floats_[std::max(kKeyFloats, kValues + kValueFloats)];
};

}  // namespace kernelcut::xpu
