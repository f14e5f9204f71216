// A work-group's local memory: its queries, and one tile of K and V at a time, widened to fp32.
#pragma once

#include "common/elements.h"
#include "sycl/attention/block.h"

namespace kernelcut::xpu {

// Widens one of kParts parts of a row of `tensor`, and writes its elements `step` floats apart.
template <int kParts, class T>
KC_INLINE void widen_part(const TensorView& tensor, const T* row, int dims, int part, float* to,
                          int step) {
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  using Words = uint32_t __attribute__((ext_vector_type(kPacketWidth / kPerWord), may_alias));
  const int packets = dims / kPacketWidth;
  const int begin = packets * part / kParts * kPacketWidth;
  const int end = packets * (part + 1) / kParts * kPacketWidth;

  const int64_t strides = tensor.page_stride | tensor.token_stride | tensor.head_stride;
  if ((reinterpret_cast<uintptr_t>(tensor.data) | strides * sizeof(T)) % sizeof(Words) != 0) {
    // Only CPU tensors may be unaligned.
    for (int d = begin; d < end; ++d) to[d * step] = to_float(row[d]);
    return;
  }
  for (int d = begin; d < end; d += kPacketWidth) {
    const Words words = *reinterpret_cast<const Words*>(row + d);
    KC_UNROLL
    for (int i = 0; i < kPacketWidth; ++i) {
      const uint32_t bits = words[i / kPerWord] >> i % kPerWord * 8 * sizeof(T);
      to[(d + i) * step] = to_float(T{static_cast<decltype(T::bits)>(bits)});
    }
  }
}

template <class Config>
struct Tiles {
  static constexpr int kRows = Block<Config>::kRows, kKeys = Config::kBlockKeys;
  // Odd, so that lanes that each write a row of V meet different banks.
  static constexpr int kValueStride = Config::kHeadDimV + 1;

  float queries[kRows][Config::kHeadDimQK];
  float keys[Config::kHeadDimQK][kKeys];  // transposed, so that a lane takes a key
  float values[kKeys][kValueStride];
  float weights[kRows][kKeys];
  static_assert(sizeof(queries) + sizeof(keys) + sizeof(values) + sizeof(weights) <= 64 << 10,
                "Intel GPUs promise a work-group no more local memory");

  // Each sub-group loads its own rows.
  KC_INLINE void load_queries(const AttentionParams& p, const Block<Config>& block,
                              const WorkItem& me) {
    constexpr int kLanesPerRow = kLanes / Config::kSubGroupRows;
    const int index = me.sub_group() * Config::kSubGroupRows + me.lane() / kLanesPerRow;
    const Row row = block.row(p, index);
    const auto* q = p.q.row<typename Config::Q>(0, block.sequence.q_start + row.query, row.head);
    widen_part<kLanesPerRow>(p.q, q, p.head_dim_qk, me.lane() % kLanesPerRow, queries[index], 1);
  }

  // A work-item loads a part of one key's rows, so it reads the block table once. Places outside
  // `used` repeat the nearest key inside: nothing else may be read.
  KC_INLINE void load_keys(const AttentionParams& p, const Block<Config>& block, const WorkItem& me,
                           int first_key, KeyRange used) {
    using KV = typename Config::KV;
    constexpr int kColumns = kKeys / kLanes, kParts = Config::kSubGroups / kColumns;
    const int place = me.sub_group() % kColumns * kLanes + me.lane();
    const int key = clamp_to(first_key + place, used.begin, used.end - 1);
    const KV* k = key_row<KV>(p, p.k, block.sequence, key, block.kv_head);
    const KV* v = key_row<KV>(p, p.v, block.sequence, key, block.kv_head);
    const int part = me.sub_group() / kColumns;
    widen_part<kParts>(p.k, k, p.head_dim_qk, part, &keys[0][place], kKeys);
    widen_part<kParts>(p.v, v, p.head_dim_v, part, values[place], 1);
  }
};

// sums[r][c] += left[r][i] * right[i][lane + c * kLanes] for each i of `inner`. All lanes read the
// same element of `left`, and neighbours of `right`.
template <int kRows, int kColumns, int kLeftStride, int kRightStride>
KC_INLINE void add_product(float (*sums)[kColumns], const float (*left)[kLeftStride],
                           const float (*right)[kRightStride], int lane, KeyRange inner) {
  // Four sums at a time are what the CPU device has registers for.
  constexpr int kStrip = kRows < 4 ? 4 / kRows : 1;
  KC_UNROLL
  for (int first = 0; first < kColumns; first += kStrip) {
    for (int i = inner.begin; i < inner.end; ++i) {
      KC_UNROLL
      for (int c = first; c < first + kStrip && c < kColumns; ++c) {
        const float element = right[i][lane + c * kLanes];
        KC_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][c] += left[r][i] * element;
      }
    }
  }
}

}  // namespace kernelcut::xpu
