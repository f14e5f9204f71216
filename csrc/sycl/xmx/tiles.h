// A work-group's local memory: its queries, and a tile of K and V, as the matrix engine reads them.
// All have the query's type. Dims and keys that the call lacks are zeros.
#pragma once

#include "sycl/attention/block.h"
#include "sycl/xmx/engine.h"

namespace kernelcut::xmx {

using xpu::PackedElements;

// Only the CPU device gets tensors that may be unaligned.
template <class Config, bool kOnCpu>
class Tiles {
 public:
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  using Block = xpu::Block<Config::kBlockRows>;
  static constexpr int kKeys = Config::kBlockKeys, kSteps = Config::kHeadDimQK / kDepth;
  // A row has a work-item for each part of V's dims.
  static constexpr int kItems = Config::kBlockRows * Config::kValueParts;

  Slab keys[kSteps][kKeys / kHeight];                        // keys by dims
  Slab values[Config::kHeadDimV / kHeight][kKeys / kDepth];  // dims by keys
  FragmentB queries[kSteps][Config::kBlockRows];

  KC_INLINE void load_queries(const AttentionParams& p, const Block& block, const WorkItem& me) {
    const int index = me.index() / Config::kValueParts;
    const xpu::Row row = block.row(p, index);
    const Q* const q = p.q.row<const Q>(0, block.token(row), row.head);
    KC_NO_UNROLL
    for (int d = me.index() % Config::kValueParts * kPacketWidth; d < Config::kHeadDimQK;
         d += Config::kValueParts * kPacketWidth) {
      Words* const halves = reinterpret_cast<Words*>(&queries[d / kDepth][index]);
      halves[d % kDepth / kPacketWidth] = read(p.q, q, d, p.head_dim_qk).words;
    }
  }

  // A work-item loads a part of two neighbouring keys. It puts zeros for the infinities and NaNs
  // of V, which a weight of 0 would not hide, and returns whether it met any.
  KC_INLINE bool load_keys(const AttentionParams& p, const Block& block, const WorkItem& me,
                           int first_key, KeyRange used) {
    constexpr int kItemsPerPair = kItems / (kKeys / 2), kStride = kItemsPerPair * kPacketWidth;
    const int place = me.index() / kItemsPerPair * 2;
    const int first_dim = me.index() % kItemsPerPair * kPacketWidth;
    const KV *k[2], *v[2];
    KC_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int key = first_key + place + i;
      const KeyPlace at = used.contains(key) ? key_place(p, block.sequence, key) : KeyPlace{};
      k[i] = used.contains(key) ? p.k.row<const KV>(at.page, at.slot, block.kv_head) : nullptr;
      v[i] = used.contains(key) ? p.v.row<const KV>(at.page, at.slot, block.kv_head) : nullptr;
    }

    KC_NO_UNROLL
    for (int d = first_dim; d < Config::kHeadDimQK; d += kStride) {
      KC_UNROLL
      for (int i = 0; i < 2; ++i) {
        uint16_t* const to = keys[d / kDepth][place / kHeight].at[place % kHeight + i];
        *reinterpret_cast<Words*>(to + d % kDepth) = read(p.k, k[i], d, p.head_dim_qk).words;
      }
    }

    bool all_finite = true;
    const auto finite_bits = [&](Q x) -> uint32_t {
      const bool is_finite = (x.bits & kExponent) != kExponent;
      all_finite &= is_finite;
      return is_finite ? x.bits : 0;
    };
    KC_NO_UNROLL
    for (int d = first_dim; d < Config::kHeadDimV; d += kStride) {
      const auto even = read(p.v, v[0], d, p.head_dim_v), odd = read(p.v, v[1], d, p.head_dim_v);
      Slab& slab = values[d / kHeight][place / kDepth];
      KC_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        *reinterpret_cast<Pair*>(&slab.at[i][place % kDepth]) =
            finite_bits(even[i]) | finite_bits(odd[i]) << 16;
      }
    }
    return !all_finite;
  }

 private:
  using Words = typename PackedElements<Q>::Words;
  using Pair = uint32_t __attribute__((may_alias));
  static constexpr uint32_t kExponent = std::is_same_v<Q, BF16> ? 0x7f80 : 0x7c00;

  template <class T>
  KC_INLINE static PackedElements<Q> read(const TensorView& tensor, const T* row, int d, int dims) {
    if (!row || d >= dims) return {};
    const auto stored =
        PackedElements<T>::load(row + d, !kOnCpu || xpu::has_aligned_rows<T>(tensor));
    if constexpr (std::is_same_v<T, Q>) {
      return stored;
    } else {
      PackedElements<Q> widened;
      KC_UNROLL
      for (int i = 0; i < kPacketWidth; ++i) {
        widened.words[i / 2] |= nearest_bits<Q>(to_float(stored[i])) << i % 2 * 16;
      }
      return widened;
    }
  }
};

}  // namespace kernelcut::xmx
