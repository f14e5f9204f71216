// The descales of a tile's keys, where each token has its own. A lane holds those of one key in 32.
#pragma once

#include "cuda/common/fragments.cuh"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

template <int kKeys, class Form>
class TileScales {
 public:
  // Keys that are not in use get 1.
  KC_DEVICE void load(const KernelParams& p, const HeadGroup& group, int first_key) {
    if (first_key == first_key_) return;
    if constexpr (kLooksAhead) {
      const int key = first_key + lane_index() % kKeys;
      // Decode is bound by memory, so its scales and its pages are asked for a tile ahead each.
      if (first_key != first_key_ + kKeys) {
        in_use_ = group.used_keys<Form>(p);
        next_ = fetch(p, group, key, group.table_entry<Form>(p, key, in_use_), in_use_);
        entry_ = group.table_entry<Form>(p, key + kKeys, in_use_);
      }
      keep(p, 0, next_, in_use_.contains(key));
      next_ = fetch(p, group, key + kKeys, entry_, in_use_);
      entry_ = group.table_entry<Form>(p, key + 2 * kKeys, in_use_);
    } else {
      in_use_ = group.used_keys<Form>(p);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int key = first_key + 32 * i + lane_index();
        keep(p, i, fetch(p, group, key, group.table_entry<Form>(p, key, in_use_), in_use_),
             in_use_.contains(key));
      }
    }
    first_key_ = first_key;
  }

  // Of the key of an element of the scores.
  KC_DEVICE float of_k(int element) const { return of(k_, element); }
  KC_DEVICE float of_v(int element) const { return of(v_, element); }

 private:
  static constexpr int kRounds = ceil_div(kKeys, 32);
  static constexpr bool kLooksAhead = kKeys <= 32;

  KC_DEVICE static uint2 fetch(const KernelParams& p, const HeadGroup& group, int key,
                               uint32_t entry, KeyRange in_use) {
    if (!in_use.contains(key)) return {};
    const KeyPlace at = group.place<Form>(p, key, entry);
    return {p.k_scales.stored(at.page, at.slot, group.kv_head),
            p.v_scales.stored(at.page, at.slot, group.kv_head)};
  }

  KC_DEVICE void keep(const KernelParams& p, int round, uint2 stored, bool in_use) {
    k_[round] = in_use ? p.k_scales.value(stored.x) : 1.0f;
    v_[round] = in_use ? p.v_scales.value(stored.y) : 1.0f;
  }

  KC_DEVICE static float of(const float (&scales)[kRounds], int element) {
    const int column = column_of_element(element);
    return __shfl_sync(kAllLanes, scales[column / 32], column % 32 + 2 * (lane_index() % 4));
  }

  float k_[kRounds], v_[kRounds];
  int first_key_ = -kUnbounded;
  KeyRange in_use_;
  uint2 next_;
  uint32_t entry_;
};

}  // namespace kernelcut::cuda
