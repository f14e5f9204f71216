// The descales of a tile's keys, where each token has its own. A lane holds those of one key in 32.
#pragma once

#include "cuda/common/fragments.cuh"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

template <int kKeys, class Form>
class TileScales {
 public:
  // Keys that are not in use get any scale, since their scores are hidden.
  KC_DEVICE void load(const KernelParams& p, const HeadGroup& group, int first_key) {
    if (first_key == first_key_) return;
    if constexpr (kLooksAhead) {
      const int key = first_key + lane_index() % kKeys;
      // Decode is bound by memory, so its scales and its pages are asked for a tile ahead each.
      if (__builtin_expect(first_key != first_key_ + kKeys, 0)) {
        in_use_ = group.used_keys<Form>(p);
        fetch(p, group, key, entry(p, group, key), next_);
        entry_ = entry(p, group, key + kKeys);
      }
      k_[0] = p.k_scales.value(next_.x), v_[0] = p.v_scales.value(next_.y);
      fetch(p, group, key + kKeys, entry_, next_);
      entry_ = entry(p, group, key + 2 * kKeys);
    } else {
      in_use_ = group.used_keys<Form>(p);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int key = first_key + 32 * i + lane_index();
        fetch(p, group, key, entry(p, group, key), next_);
        k_[i] = p.k_scales.value(next_.x), v_[i] = p.v_scales.value(next_.y);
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

  // With no branch around a load, nothing has to wait for it.
  template <class T>
  KC_DEVICE static void load_if(bool wanted, const T* address, uint32_t& value) {
    if constexpr (sizeof(T) == 4) {
      asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1];}"
          : "+r"(value)
          : "l"(address), "r"(int{wanted}));
    } else {
      asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
          : "+r"(value)
          : "l"(address), "r"(int{wanted}));
    }
  }

  KC_DEVICE uint32_t entry(const KernelParams& p, const HeadGroup& group, int key) const {
    uint32_t page = own_page(p, group.sequence);
    const int32_t* row = p.block_table + group.sequence.index * p.table_stride;
    load_if(p.block_table && in_use_.contains(key),
            row + p.by_page_size.quotient(group.stored<Form>(key)), page);
    return page;
  }

  KC_DEVICE void fetch(const KernelParams& p, const HeadGroup& group, int key, uint32_t entry,
                       uint2& stored) const {
    const KeyPlace at = group.place<Form>(p, key, entry);
    const auto one = [&](const TokenScalars& scales, uint32_t& value) {
      const void* data = scales.of_page.data;
      const int64_t index = scales.index(at.page, at.slot, group.kv_head);
      const bool wanted = data && in_use_.contains(key);
      const bool wide = scales.of_page.format == HeadScalars::Format::kFP32;
      value = __float_as_uint(1.0f);
      load_if(wanted && wide, static_cast<const float*>(data) + index, value);
      load_if(wanted && !wide, static_cast<const uint16_t*>(data) + index, value);
    };
    one(p.k_scales, stored.x), one(p.v_scales, stored.y);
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
