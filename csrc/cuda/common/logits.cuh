// From a tile's dot products to its logits, which are in base 2: the scale, the soft cap, ALiBi and
// the masks. `row` and `key` are those of a lane's first element.
#pragma once

#include "common/low_logits.h"
#include "common/softmax.h"
#include "cuda/common/fragments.cuh"
#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

// What turns a dot product into a logit.
template <class Form>
KC_DEVICE float logit_scale(const KernelParams& p, const HeadGroup& group, int row) {
  if constexpr (!kIsQuantised<typename Form::KV>) return kLog2E * p.softmax_scale;
  return kLog2E * score_scale(p, group.owner<Form>(p, row).sequence, group.kv_head);
}

struct Alibi {
  float slope;
  int position;
};

template <class Form>
KC_DEVICE Alibi alibi_of(const KernelParams& p, const HeadGroup& group, int row) {
  const RowOwner own = group.owner<Form>(p, row);
  return {kLog2E * p.alibi_slopes.at(own.sequence.index, group.head(p, row), 0.0f),
          own.sequence.position(own.query)};
}

// tanh from ex2: tanh.approx is good to 2^-11 only, which a cap of 50 magnifies.
KC_DEVICE float soft_cap(const KernelParams& p, float logit) {
  const float cap = kLog2E * p.softcap, growth = 2.0f * reciprocal_fast(p.softcap);
  return fmaf(-2.0f * cap, reciprocal_fast(exp2_fast(growth * logit) + 1.0f), cap);
}

// Up to this, a minimax polynomial has tanh to 1.2e-7 of its value. It leaves the special function
// unit to the exponents, and few scores come so near their cap.
inline constexpr float kSmallTanhLimit = 0.625f;

// factor * tanh(x) / x, from the square of x.
KC_DEVICE float tanh_ratio(float square, float factor) {
  float series = fmaf(square, 0.0152268902f * factor, -0.0519716097f * factor);
  series = fmaf(square, series, 0.133087137f * factor);
  series = fmaf(square, series, -0.333323761f * factor);
  return fmaf(square, series, factor);
}

// Only -inf hides a key.
KC_DEVICE float biased(float logit, float bias) {
  const float low = LowLogits::of_bias(bias);
  float sum = fmaf(bias, kLog2E, logit);
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(sum) : "f"(low));
  return bias == -kInfinity ? low : sum;
}

template <class Form>
KC_DEVICE RowMask row_mask(const KernelParams& p, const HeadGroup& group, int row) {
  const RowOwner own = group.owner<Form>(p, row);
  return {p, own.sequence, own.query, group.head(p, row)};
}

template <class Form, int kCount>
KC_DEVICE void add_alibi(const KernelParams& p, const HeadGroup& group, int row, int key,
                         float (&s)[kCount]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Alibi alibi = alibi_of<Form>(p, group, row + 8 * r);
    const float slope = alibi.slope, distance = alibi.position - key;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (row_of_element(i) == r) s[i] -= slope * fabsf(distance - column_of_element(i));
    }
  }
}

// For rows that each see one run of keys.
template <class Form, int kCount>
KC_DEVICE void hide_unseen(const KernelParams& p, const HeadGroup& group, int row, int key,
                           float (&s)[kCount]) {
  const KeyRange seen[2] = {group.row_keys<Form>(p, row), group.row_keys<Form>(p, row + 8)};
  if (__any_sync(kAllLanes, seen[0].end - key <= column_of_element(kCount - 1))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = column_of_element(i) < seen[row_of_element(i)].end - key ? s[i] : -kInfinity;
    }
  }
  if (__builtin_expect(__any_sync(kAllLanes, max(seen[0].begin, seen[1].begin) > key), 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = column_of_element(i) < seen[row_of_element(i)].begin - key ? -kInfinity : s[i];
    }
  }
}

// For rows that each see a few runs of keys.
template <class Form, int kCount>
KC_DEVICE void hide_outside_ranges(const KernelParams& p, const HeadGroup& group, int row, int key,
                                   float (&s)[kCount]) {
  static_assert(kCount <= 64);
  // A bit for each of this lane's columns that come before a key.
  const auto before = [key](int other) {
    const int columns = max(other - key, 0);
    return __funnelshift_lc(~0u, 0, min(columns / 8 * 2 + min(columns % 8, 2), 32));
  };
  uint32_t seen[2] = {};
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const RowMask mask = row_mask<Form>(p, group, row + 8 * r);
    seen[0] = seen[1], seen[1] = 0;
#pragma unroll
    for (int i = 0; i < kMaxKeyRanges; ++i) {
      if (i > 0 && i >= p.masks.range_count) break;
      const KeyRange keys = mask.keys(i);
      seen[1] |= before(keys.end) & ~before(keys.begin);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!(seen[row_of_element(i)] >> (i / 4 * 2 + i % 2) & 1)) s[i] = -kInfinity;
  }
}

// For any masks. The scores move through one short loop, which keeps this rare path small.
template <class Form, int kCount>
KC_DEVICE void add_row_masks(const KernelParams& p, const HeadGroup& group, int row, int key,
                             float (&s)[kCount]) {
  const auto element = [](int n) {
    return n % (kCount / 2) / 2 * 4 + n / (kCount / 2) * 2 + n % 2;
  };
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const RowMask mask = row_mask<Form>(p, group, row + 8 * r);
#pragma unroll 1
    for (int column = 0; column < 2 * kCount; column += 8) {
      const float done[2] = {biased(s[0], mask.bias(key + column)),
                             biased(s[1], mask.bias(key + column + 1))};
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        s[element(n)] = n + 2 < kCount ? s[element(n + 2)] : done[n % 2];
    }
  }
}

// The same for a tile that lies within the dense mask. `column` is that of the first element.
template <int kCount>
KC_DEVICE void add_dense_mask(const KernelParams& p, const HeadGroup& group, int row, int column,
                              float (&s)[kCount]) {
  using Format = DenseMask::Format;
  const DenseMask& dense = p.masks.dense;
  const int bytes = dense.element_bytes();
  const char* rows[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r] = dense.row(group.sequence.index, group.sequence.q_start, group.query(p, row + 8 * r),
                        group.head(p, row + 8 * r)) +
              int64_t{column} * bytes;
    // Prefill goes backwards, and a mask is seldom read twice.
    const int ahead = 4 * kCount + fresh_lane_index() % 4 * kCount / 2;
    if (column >= ahead) prefetch_to_l2(rows[r] - ahead * bytes);
  }
  const auto load = [&](auto type, int i, int per_load = 1) {
    return __ldg(reinterpret_cast<const decltype(type)*>(rows[row_of_element(i)]) +
                 column_of_element(i) / per_load);
  };
  const auto starts = reinterpret_cast<uintptr_t>(rows[0]) | reinterpret_cast<uintptr_t>(rows[1]);
  const bool in_pairs = __all_sync(kAllLanes, (starts & (2 * bytes - 1)) == 0);
  if (dense.format == Format::kBool && in_pairs) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      s[i] = load(uint16_t{}, i, 2) & 0xff << i % 2 * 8 ? s[i] : -kInfinity;
    return;
  }
  if (dense.format == Format::kBool) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = load(char{}, i) ? s[i] : -kInfinity;
    return;
  }
  if (dense.format == Format::kFP32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = biased(s[i], load(float{}, i));
    return;
  }
  uint32_t pairs[kCount / 2];
  if (!in_pairs) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      pairs[i / 2] = load(uint16_t{}, i) | load(uint16_t{}, i + 1) << 16;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pairs[i / 2] = load(uint32_t{}, i, 2);
  }
  // In both formats, -inf and every bias that biased() must care about have at least these bits.
  constexpr uint32_t kLowBits = 0xfc00;
  uint32_t lowest = 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; i += 2) lowest = __vimax3_u16x2(lowest, pairs[i], pairs[i + 1]);
  const bool has_low = __any_sync(kAllLanes, max(lowest >> 16, lowest & 0xffff) >= kLowBits);
  const auto add = [&](auto type) {
    const auto bias = [&](int i) {
      return to_float(decltype(type){static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)});
    };
    if (has_low) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) s[i] = biased(s[i], bias(i));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) s[i] = fmaf(bias(i), kLog2E, s[i]);
    }
  };
  dense.format == Format::kBF16 ? add(BF16{}) : add(FP16{});
}

}  // namespace kernelcut::cuda
