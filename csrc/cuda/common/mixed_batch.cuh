// Shares the GPU between the prefill and decode kernels of one call.
//
// Prefill is bound by the tensor cores and decode by memory, which part of the multiprocessors can
// saturate. So on sm90 the two run side by side. Each works out the same split from the lengths,
// and its other blocks leave at once. A poor estimate costs time, never correctness.
#pragma once

#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

KC_INLINE bool shares_gpu(const AttentionParams& p) {
  return p.min_queries > 1 || p.max_queries < kUnbounded;
}

// The part of the GPU that decode should get, from 0 to 1. Called by a whole warp.
KC_DEVICE float decode_share(const KernelParams& p, int kv_element_bytes) {
  // Nanoseconds of one H200 multiprocessor for each key and dim.
  constexpr float kPrefillRow = 2.0f / 4600.0f;
  const float decode_tile = kv_element_bytes == 1 ? 1.0f / 36.0f : 1.0f / 26.0f;
  constexpr int kStartUpKeys = 64, kTypicalRows = 128;  // of a prefill tile

  const int decode_queries = p.min_queries > 1 ? p.min_queries - 1 : p.max_queries;
  const bool has_runs = run_count(p, decode_queries);
  float prefill = 0.0f, decode = 0.0f;
  for (int index = lane_index(); index < p.batch; index += 32) {
    const Sequence s = load_sequence(p, index);
    const KeyRange keys = s.visible(p, s.q_len / 2, s.q_len / 2);
    const float work = keys.end - keys.begin + kStartUpKeys;
    const int rows = s.q_len * p.by_group.value();
    if (s.q_len > decode_queries) {
      prefill += work * kPrefillRow * (kTypicalRows * ceil_div(rows, kTypicalRows));
    } else {
      const int spared = has_runs ? min(planned(p, s).spared_keys, keys.size()) : 0;
      decode += (work - spared) * decode_tile * ceil_div(rows, 16);
    }
  }
  prefill = sum_over_lanes(prefill);
  decode = sum_over_lanes(decode);
  return decode == 0.0f ? 0.0f : __fdividef(decode, decode + prefill);
}

// How many of a kernel's `blocks` stay for decode. A side that has work gets at least one.
KC_DEVICE int decode_blocks(float share, int blocks) {
  return share >= 1.0f ? blocks : min(blocks - 1, __float2int_ru(share * blocks));
}

}  // namespace kernelcut::cuda
