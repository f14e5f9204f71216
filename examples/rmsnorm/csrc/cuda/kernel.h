// RMSNorm with FP8 output. A block keeps one row in its registers, so the row is read once.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <stdexcept>

#include "params.h"

namespace rmsnorm::cuda {

using float16 = __half;
using float32 = float;

constexpr int kWarps = 8, kThreads = 32 * kWarps;

template <class T, Fp8 kFormat, int kWidth>
__global__ void normalise(Params p) {
  const size_t start = size_t{blockIdx.x} * p.width;
  float values[kWidth / kThreads], squares = 0;
#pragma unroll
  for (int k = 0; k < kWidth / kThreads; ++k) {
    const int i = k * kThreads + threadIdx.x;
    values[k] = i < p.width ? float(static_cast<const T*>(p.x)[start + i]) : 0;
    squares += values[k] * values[k];
  }

  __shared__ float of_warp[kWarps];
  for (int lanes = 16; lanes; lanes /= 2) squares += __shfl_xor_sync(~0u, squares, lanes);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (float part : of_warp) squares += part;

  const float scale = rsqrtf(squares / p.width + kEpsilon);
#pragma unroll
  for (int k = 0; k < kWidth / kThreads; ++k) {
    const int i = k * kThreads + threadIdx.x;
    if (i >= p.width) break;
    const float value = values[k] * scale * float(static_cast<const T*>(p.weight)[i]);
    static_cast<__nv_fp8_storage_t*>(p.out)[start + i] =
        __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kFormat == Fp8::e4m3 ? __NV_E4M3 : __NV_E5M2);
  }
}

template <class T, Fp8 kFormat, int kWidth>
void run(const Params& p) {
  if (p.rows == 0) return;
  normalise<T, kFormat, kWidth>
      <<<p.rows, kThreads, 0, reinterpret_cast<cudaStream_t>(p.stream)>>>(p);
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

}  // namespace rmsnorm::cuda
