// The descales of a tile's keys, where each token has its own. A lane holds those of one key in 32.
#pragma once

#include "cuda/common/fragments.cuh"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

template <int kKeys>
class LaneScales {
 public:
  // Of the key of an element of the scores.
  KC_DEVICE float of_k(int element) const { return of(k_, element); }
  KC_DEVICE float of_v(int element) const { return of(v_, element); }

 protected:
  static constexpr int kRounds = ceil_div(kKeys, 32);
  float k_[kRounds], v_[kRounds];

 private:
  KC_DEVICE static float of(const float (&scales)[kRounds], int element) {
    const int column = column_of_element(element);
    return __shfl_sync(kAllLanes, scales[column / 32], column % 32 + 2 * (lane_index() % 4));
  }
};

// Loads them from global memory when the softmax asks.
template <int kKeys, class Form>
class TileScales : public LaneScales<kKeys> {
 public:
  // Keys that are not in use get any scale, since their scores are hidden.
  KC_DEVICE void load(const KernelParams& p, const HeadGroup& group, int first_key) {
    if (first_key == first_key_) return;
    if constexpr (kLooksAhead) {
      const int key = first_key + lane_index() % kKeys;
      // A short tile hides no wait, so its scales and its pages are asked for a tile ahead each.
      if (__builtin_expect(first_key != first_key_ + kKeys, 0)) {
        in_use_ = group.used_keys<Form>(p);
        fetch(p, group, key, entry(p, group, key));
        entry_ = entry(p, group, key + kKeys);
      }
      keep(p, 0);
      fetch(p, group, key + kKeys, entry_);
      entry_ = entry(p, group, key + 2 * kKeys);
    } else {
      in_use_ = group.used_keys<Form>(p);
#pragma unroll
      for (int i = 0; i < this->kRounds; ++i) {
        const int key = first_key + 32 * i + lane_index();
        fetch(p, group, key, entry(p, group, key));
        keep(p, i);
      }
    }
    first_key_ = first_key;
  }

 private:
  static constexpr bool kLooksAhead = kKeys <= 32;

  // A load waits for an earlier one into its register, even when it is switched off.
  struct Stored {
    uint32_t wide, narrow;
  };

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

  KC_DEVICE void fetch(const KernelParams& p, const HeadGroup& group, int key, uint32_t entry) {
    const KeyPlace at = group.place<Form>(p, key, entry);
    const auto one = [&](const TokenScalars& scales, Stored& stored) {
      const void* data = scales.of_page.data;
      const int64_t index = scales.index(at.page, at.slot, group.kv_head);
      const bool wanted = data && in_use_.contains(key);
      const bool wide = scales.of_page.format == HeadScalars::Format::kFP32;
      stored = {data ? 0 : __float_as_uint(1.0f), 0};
      load_if(wanted && wide, static_cast<const float*>(data) + index, stored.wide);
      load_if(wanted && !wide, static_cast<const uint16_t*>(data) + index, stored.narrow);
    };
    one(p.k_scales, next_k_), one(p.v_scales, next_v_);
  }

  KC_DEVICE void keep(const KernelParams& p, int round) {
    this->k_[round] = p.k_scales.value(next_k_.wide | next_k_.narrow);
    this->v_[round] = p.v_scales.value(next_v_.wide | next_v_.narrow);
  }

  int first_key_ = -kUnbounded;
  KeyRange in_use_;
  Stored next_k_, next_v_;
  uint32_t entry_;
};

}  // namespace kernelcut::cuda
