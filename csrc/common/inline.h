// Marks the small functions that the host and every device share.
#pragma once

#ifdef __CUDACC__
#define KC_INLINE __host__ __device__ __forceinline__
#define KC_ROLLED _Pragma("unroll 1")
#else
#define KC_INLINE inline __attribute__((always_inline))
#define KC_ROLLED
#endif
