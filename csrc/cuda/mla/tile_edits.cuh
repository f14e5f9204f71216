// What the leader changes in shared memory before a product reads it.
#pragma once

#include "cuda/mla/shared_memory.cuh"
#include "cuda/mla/softmax.cuh"

namespace kernelcut::mla {

KC_DEVICE void finish_edit() {
  fence_async_proxy();
  barrier_sync(kLeaderWarps, 128);
}

// FP8 widens to FP16 in a quarter of the instructions that BF16 takes, so BF16 queries become FP16,
// under a power of two that brings a row's largest element to 2^14. A row's four lanes call this,
// and get what one then stands for.
template <class Tile>
KC_DEVICE float row_to_fp16(uint32_t tile, int row) {
  const uint32_t first = tile + row * 128 + row % 2 * 64 + fresh_lane_index() % 4 * 16;
  const auto chunk = [&](int i) { return (first ^ i % 2 * 64) + i / 2 * Tile::kBlockBytes; };
  uint32_t largest = 0x1f801f80u;  // 2^-64, twice
#pragma unroll 6
  for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
    const uint4 x = load_shared<uint4>(chunk(i));
    for (uint32_t two : {x.x, x.y, x.z, x.w}) largest = __vmaxu2(largest, two & 0x7f807f80u);
  }
  const float top = max_over_lanes<4>(__uint_as_float(max(largest << 16, largest & 0xffff0000u)));
  const uint32_t unit = __float_as_uint(top) - (14 << 23);
  const float inverse = __uint_as_float((254 << 23) - unit);
  const auto convert = [&](uint32_t two) {
    return pack<FP16>(inverse * __uint_as_float(two << 16),
                      inverse * __uint_as_float(two & 0xffff0000u));
  };
  uint4 next = load_shared<uint4>(chunk(0));
#pragma unroll 2
  for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
    const uint4 x = next;
    if (i + 1 < 2 * Tile::kBlocks) next = load_shared<uint4>(chunk(i + 1));
    store_shared(chunk(i), {convert(x.x), convert(x.y)}, {convert(x.z), convert(x.w)});
  }
  return __uint_as_float(unit);
}

KC_DEVICE bool any_leader_thread(bool condition) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(int{condition}), "n"(int{kLeaderWarps})
      : "memory");
  return any;
}

// A NaN or an infinity in V would reach the rows that do not see it, as zero times NaN. But V is
// part of K, so the rows that do see it have it in their scores `s`, and it can be cleared.
template <class T>
KC_DEVICE void clear_poison(const Scores& s, uint32_t left, uint32_t right) {
  float total = 0.0f;
#pragma unroll
  for (float score : s) total += score;
  if (__builtin_expect(!any_leader_thread(!isfinite(total)), 1)) return;

  constexpr uint32_t kExponent = std::is_same_v<T, FP16> ? 0x7c00 : 0x7f80;
  const auto finite = [](uint32_t two) {
    return two & ((~two & kExponent ? 0xffffu : 0) | (~two >> 16 & kExponent ? 0xffff0000u : 0));
  };
  constexpr int kHalfBytes = Shared<T>::kHalfBytes;
#pragma unroll 1
  for (int byte = threadIdx.x % 128 * 16; byte < 2 * kHalfBytes; byte += 128 * 16) {
    const uint32_t chunk = (byte < kHalfBytes ? left : right) + byte % kHalfBytes;
    const uint4 x = load_shared<uint4>(chunk);
    store_shared(chunk, {finite(x.x), finite(x.y)}, {finite(x.z), finite(x.w)});
  }
  finish_edit();
}

}  // namespace kernelcut::mla
