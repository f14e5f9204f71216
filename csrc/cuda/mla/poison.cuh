// Keeps a NaN or an infinity in V from the rows that do not see it.
#pragma once

#include "cuda/mla/shared_memory.cuh"

namespace kernelcut::mla {

// Follows a change that the scoring warps make to what a product will read.
KC_DEVICE void finish_edit() {
  fence_async_proxy();
  barrier_sync(kScoringWarps, 128);
}

KC_DEVICE bool any_scoring_thread(bool condition) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(int{condition}), "n"(int{kScoringWarps})
      : "memory");
  return any;
}

template <class T>
KC_DEVICE uint32_t finite_or_zero(uint32_t elements) {
  if constexpr (kIsFp8<T>) {
    constexpr uint32_t kBits = std::is_same_v<T, E4M3> ? 0x7f7f7f7f : 0x7c7c7c7c;
    return elements & __vcmpne4(elements & kBits, kBits);
  } else {
    constexpr uint32_t kBits = std::is_same_v<T, FP16> ? 0x7c007c00 : 0x7f807f80;
    return elements & __vcmpne2(elements & kBits, kBits);
  }
}

// It would reach them as zero times NaN. But V is part of K, so the rows that do see it have it in
// their scores `s`, and it can be cleared from the two halves of V.
template <class T, int kHalfBytes, int kCount>
KC_DEVICE void clear_poison(const float (&s)[kCount], uint32_t left, uint32_t right) {
  float total = 0.0f;
#pragma unroll
  for (float score : s) total += score;
  if (__builtin_expect(!any_scoring_thread(!isfinite(total)), 1)) return;

#pragma unroll 1
  for (int byte = threadIdx.x % 128 * 16; byte < 2 * kHalfBytes; byte += 128 * 16) {
    const uint32_t chunk = (byte < kHalfBytes ? left : right) + byte % kHalfBytes;
    const uint4 x = load_shared<uint4>(chunk);
    store_shared(chunk, {finite_or_zero<T>(x.x), finite_or_zero<T>(x.y)},
                 {finite_or_zero<T>(x.z), finite_or_zero<T>(x.w)});
  }
  finish_edit();
}

}  // namespace kernelcut::mla
