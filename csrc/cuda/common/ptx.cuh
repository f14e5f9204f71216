// The instructions that every CUDA kernel uses, from sm80 on.
#pragma once

#include <type_traits>

#include "common/dtypes.h"

#define KC_DEVICE __device__ __forceinline__

namespace kernelcut::cuda {

inline constexpr uint32_t kAllLanes = 0xffffffffu;

KC_DEVICE int lane_index() { return threadIdx.x % 32; }

// For code outside the main loops. What is derived from lane_index() gets hoisted to the top of
// the kernel, where it takes registers from them.
KC_DEVICE int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
KC_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

KC_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

template <class T>
KC_DEVICE const T* shuffle_pointer(const T* pointer, int lane) {
  return reinterpret_cast<const T*>(
      __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(pointer), lane));
}

// Over each run of kLanes lanes.
template <int kLanes = 32>
KC_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kLanes>
KC_DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <class T>
KC_DEVICE T inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

KC_DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KC_DEVICE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KC_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

KC_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Reads `bytes` and no more, and writes zeros for the rest of kBytes.
template <int kBytes>
KC_DEVICE void copy_first_bytes(uint32_t target, const void* source, int bytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// Writes zeros and reads nothing when `valid` is false. 16 bytes bring their whole line to L2.
template <int kBytes>
KC_DEVICE void copy_async(uint32_t target, const void* source, bool valid) {
  const int bytes = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(bytes)
                 : "memory");
  } else {
    copy_first_bytes<kBytes>(target, source, bytes);
  }
}

// For data that is read once: its lines are the first that L2 gives up.
KC_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

KC_DEVICE uint64_t evict_normal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// As copy_async<16>, with one of those policies.
KC_DEVICE void stream_async(uint32_t target, const void* source, bool valid,
                            uint64_t policy = evict_first()) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
      "l"(source), "r"(valid ? 16 : 0), "l"(policy)
      : "memory");
}

KC_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

KC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillInFlight>
KC_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

template <class Words>
KC_DEVICE Words load_shared(uint32_t address) {
  Words w;
  if constexpr (sizeof(Words) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w) : "r"(address) : "memory");
  } else if constexpr (sizeof(Words) == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(w.x), "=r"(w.y)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "r"(address)
                 : "memory");
  }
  return w;
}

KC_DEVICE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

KC_DEVICE void store_shared(uint32_t address, uint2 low, uint2 high) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(low.x), "r"(low.y),
               "r"(high.x), "r"(high.y)
               : "memory");
}

KC_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

KC_DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

// d[0..3] += a (16 x 16) times b (16 x 8).
template <class T>
KC_DEVICE void mma(float* d, const uint4& a, uint32_t b0, uint32_t b1) {
#define KC_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, FP16>) {
    KC_MMA("f16");
  } else {
    KC_MMA("bf16");
  }
#undef KC_MMA
}

// Programmatic dependent launch: a kernel started with Start::kEarly may run beside the one before
// it on the stream, from that one's release_next_kernel() until its own wait_previous_kernel().
KC_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

KC_DEVICE void wait_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kernelcut::cuda
